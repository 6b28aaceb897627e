"""Predictions and accuracy."""

import difflib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.pixels import as_input
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.ops.gemm import FastLinears
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.state import State

# int8 moves the lead of one cosine over another by about 0.01, and on unusual images by up to 0.15. Scores beyond ±1
# get the same margins as a share.
_CLOSE_CALL, _CLOSE_CALL_IF_UNUSUAL = 0.03, 0.25
# An image is plain if more than this share of its 8 × 8 tiles each lie within two grey levels.
_PLAIN_SHARE, _TILE, _LEVELS = 0.2, 8, 2


class Prediction(NamedTuple):
    """One class for one image."""

    image: str
    """Its path, or `#index` for an image in memory."""
    label: str
    score: float
    """Higher is closer. It is a cosine for the default head, and never a probability."""


@dataclass(frozen=True)
class Evaluation:
    """Accuracies are in percent, and None where there is no image to take one over."""

    images: int
    accuracy: float
    base_accuracy: float | None
    novel_accuracy: float | None
    per_class: dict[str, float]
    """For each class that had images, in the model's order."""
    confusion: dict[str, dict[str, int]]
    """For each true class, how many of its images got each label."""


class StageCache:
    """For chunks of images that are scored again and again: their features, and the input of the stage `start`.

    Both share one budget of bytes. Tokens get what features leave, since those save the whole backbone.
    """

    def __init__(self, budget: int, images: int, start: int) -> None:
        self.start = start
        self._budget, self._images = budget, images
        self.tokens: dict[tuple[int, int], Tensor] = {}
        self.features: dict[tuple[int, int], Tensor] = {}
        self.exact: dict[int, Tensor] = {}
        """The fp32 features of close calls, by image. Only chunks in `features` have any."""

    def outdate(self, frozen_stages: int) -> None:
        """The backbone has changed, but for so many leading stages."""
        self.features.clear()
        self.exact.clear()
        if frozen_stages < self.start:
            self.tokens.clear()

    def put(self, key: tuple[int, int], tokens: Tensor, features: Tensor) -> None:
        """`key` is the chunk's bounds. The first images are the ones kept, since every session scores them."""
        one = features[0].nbytes
        if key[1] * one <= self._budget:
            self.features[key] = features
        if self.start > 1 and self._images * one + key[1] * tokens[0].nbytes <= self._budget:
            self.tokens[key] = tokens


@contextmanager
def inference(precision: str, device: torch.device) -> Iterator[None]:
    routing = FastLinears() if device.type == "cpu" else nullcontext()
    with torch.no_grad(), runtime.autocast(precision, device), routing:
        yield


def chunk_size(state: State) -> int:
    return state.classifier.backbone.chunk_size(state.config.runtime.micro_batch)


def _get_ready(state: State) -> None:
    guard(state.device)
    if state.config.runtime.eval_precision == "int8" and state.classifier.memory.has_images:
        # A model that was trained without int8 takes its scales from its exemplars. Without those, it stays in fp32.
        state.classifier.backbone.prepare_int8(state.classifier.memory.images)


def score_chunks(
    state: State,
    pixels: Callable[[slice], Tensor],
    chunks: Iterable[slice],
    cache: StageCache | None = None,
    thresholds: Tensor | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk with its scores (images, classes). `pixels` gives a chunk's uint8 images.

    Give `thresholds` (classes,) if an image's best score will be compared with its class's.
    """
    _get_ready(state)
    classifier, cache = state.classifier, cache or StageCache(0, 0, 0)
    for chunk in chunks:
        key = chunk.start, chunk.stop
        read = functools.cache(lambda chunk=chunk: pixels(chunk))
        with inference(state.config.runtime.eval_precision, state.device):
            if (features := cache.features.get(key)) is None:
                if (tokens := cache.tokens.get(key)) is None:
                    tokens = classifier.backbone.advance(as_input(read(), state.device), 0, cache.start)
                features = classifier.summarise(tokens, cache.start)
                cache.put(key, tokens, features)
            exact = cache.exact if key in cache.features else {}
            _, scores = _settled(state, features, read, exact, chunk.start, thresholds)
        yield chunk, scores


def features_of(state: State, pixels: Tensor) -> Tensor:
    """What the head scores, for a chunk of uint8 images."""
    _get_ready(state)
    with inference(state.config.runtime.eval_precision, state.device):
        features = state.classifier.summarise(as_input(pixels, state.device))
        return _settled(state, features, lambda: pixels, {}, 0)[0] if runtime.int8_enabled() else features


def _settled(
    state: State,
    features: Tensor,
    pixels: Callable[[], Tensor],
    exact: dict[int, Tensor],
    first: int,
    thresholds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Features and their scores. After int8, close calls are redone in fp32, so that rounding seldom decides a label.

    `exact` keeps these by the number of their image, and `first` is the number of the first one here.
    """
    head = state.classifier.head
    scores = head(features)
    if not runtime.int8_enabled():
        return features, scores
    rows = _close_calls(state, features, scores, pixels, thresholds)
    if not (close := rows.tolist()):
        return features, scores
    if missing := [row for row in close if first + row not in exact]:
        with runtime.autocast("fp32", state.device):
            found = state.classifier.summarise(as_input(pixels()[missing], state.device))
        exact.update(zip((first + row for row in missing), found, strict=True))
    redone = torch.stack([exact[first + row] for row in close])
    return features.index_copy(0, rows, redone), scores.index_copy(0, rows, head(redone))


def _close_calls(
    state: State, features: Tensor, scores: Tensor, pixels: Callable[[], Tensor], thresholds: Tensor | None
) -> Tensor:
    """The rows whose best score is so near the second, or its threshold, that rounding may have decided."""
    (best, second), chosen = F.pad(scores, (0, 1), value=-torch.inf).topk(2).values.unbind(1), scores.argmax(1)
    lead = best - second if thresholds is None else torch.minimum(best - second, (best - thresholds[chosen]).abs())
    lead = lead / best.abs().clamp(min=1)
    close = lead < _CLOSE_CALL
    if (open_ := ~close & (lead < _CLOSE_CALL_IF_UNUSUAL)).any():
        close[open_] = _is_far(state, features[open_], chosen[open_]) | _is_plain(pixels()[open_])
    return close.nonzero()[:, 0]


def _is_far(state: State, features: Tensor, classes: Tensor) -> Tensor:
    """Whether each lies further from its class's mean than nearly all remembered images do from theirs."""
    memory = state.classifier.memory
    if not len(memory.samples):
        return torch.ones_like(classes, dtype=torch.bool)
    some = slice(None, None, 1 + len(memory.samples) // 512)
    usual = (memory.samples[some] - memory.means[memory.owners[some]]).flatten(1).norm(dim=1).quantile(0.99)
    return (features - memory.means[classes]).flatten(1).norm(dim=1) > usual


def _is_plain(pixels: Tensor) -> Tensor:
    """Whether each uint8 image has much even background, as text and drawings do.

    A vision transformer keeps global information in a few background patches. Of many alike, rounding picks which.
    """
    side = min(_TILE, *pixels.shape[2:])
    tiles = pixels.unfold(2, side, side).unfold(3, side, side).flatten(4)
    return ((tiles.amax(4) - tiles.amin(4)).amax(1) <= _LEVELS).float().mean((1, 2)) > _PLAIN_SHARE


def class_numbers(classes: Sequence[str], samples: Sequence[Sample]) -> Tensor:
    """Each sample's class. A name that the model does not know is an error."""
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := sorted({sample.label for sample in samples} - set(numbers)):
        close = difflib.get_close_matches(unknown[0], classes, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"the model has not learned the class {', '.join(map(repr, unknown))}{hint}")
    return torch.tensor([numbers[sample.label] for sample in samples])


def evaluate(
    state: State,
    pixels: Callable[[slice], Tensor],
    truth: Tensor,
    reporter: Reporter,
    cache: StageCache | None = None,
) -> Evaluation:
    """Accuracy on images of the classes `truth`."""
    return tally(state, truth, _best_classes(state, pixels, len(truth), reporter, cache))


def classify(state: State, samples: Sequence[Sample], callback: Callback | None = None) -> tuple[Tensor, Tensor]:
    """The true class of each labelled sample, and the class that the model gives it."""
    truth, prepare = class_numbers(state.classes, samples), state.classifier.backbone.preprocess
    reporter = Reporter(callback, len(state.history) - 1, state.device)
    return truth, _best_classes(state, lambda chunk: prepare.batch(samples[chunk]), len(samples), reporter, None)


def _best_classes(
    state: State, pixels: Callable[[slice], Tensor], count: int, reporter: Reporter, cache: StageCache | None
) -> Tensor:
    """Each rank scores a share."""
    chunks = reporter.track("evaluate", runtime.my_chunks(count, chunk_size(state)))
    predicted = torch.zeros(count, dtype=torch.int64, device=state.device)
    with runtime.failing_together(runtime.world_size() > 1):
        for chunk, scores in score_chunks(state, pixels, chunks, cache):
            predicted[chunk] = scores.argmax(1)
    return runtime.add_up(predicted).cpu()


def tally(state: State, truth: Tensor, predicted: Tensor) -> Evaluation:
    classes, base_classes, right = state.classes, state.classifier.head.base_classes, predicted == truth

    def percent(chosen: Tensor) -> float | None:
        return 100 * int(right[chosen].sum()) / int(chosen.sum()) if chosen.any() else None

    confusion: dict[str, dict[str, int]] = {}
    for (true, given), count in sorted(Counter(zip(truth.tolist(), predicted.tolist(), strict=True)).items()):
        confusion.setdefault(classes[true], {})[classes[given]] = count
    return Evaluation(
        images=len(truth),
        accuracy=100 * int(right.sum()) / len(truth),
        base_accuracy=percent(truth < base_classes),
        novel_accuracy=percent(truth >= base_classes),
        per_class={name: 100 * row.get(name, 0) / sum(row.values()) for name, row in confusion.items()},
        confusion=confusion,
    )
