"""Predictions and accuracy."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.ops.gemm import FastLinears
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.state import State
from ckpd_fast.training.events import Reporter
from ckpd_fast.training.pixels import as_input


class Prediction(NamedTuple):
    image: str
    """Its path, or `#index` for an image in memory."""
    label: str
    score: float
    """The head's cosine: higher is closer. It is not a probability."""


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


class SummaryCache:
    """The summaries of chunks of images that are scored again and again, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        self._summaries: dict[tuple[int, int], Tensor] = {}
        self._bytes = 0

    def get(self, chunk: slice) -> Tensor | None:
        return self._summaries.get((chunk.start, chunk.stop))

    def put(self, chunk: slice, summaries: Tensor) -> None:
        if self._bytes + summaries.nbytes <= self._budget:
            self._summaries[chunk.start, chunk.stop] = summaries
            self._bytes += summaries.nbytes


@contextmanager
def _inference(state: State) -> Iterator[None]:
    routing = FastLinears() if state.device.type == "cpu" else nullcontext()
    with torch.no_grad(), runtime.autocast(state.config.runtime.eval_precision, state.device), routing:
        yield


def score_chunks(
    state: State, pixels: Callable[[slice], Tensor], chunks: Iterable[slice], cache: SummaryCache | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk with its scores (images, classes). `pixels` gives a chunk's uint8 images."""
    guard(state.device)
    cache = cache or SummaryCache(0)
    for chunk in chunks:
        with _inference(state):
            summaries = cache.get(chunk)
            if summaries is None:
                summaries = state.classifier.summarise(as_input(pixels(chunk), state.device))
                cache.put(chunk, summaries)
            scores = state.classifier.head(summaries)
        yield chunk, scores


def evaluate(
    state: State,
    pixels: Callable[[slice], Tensor],
    truth: Tensor,
    reporter: Reporter,
    cache: SummaryCache | None = None,
) -> Evaluation:
    """Accuracy on images of the classes `truth`. Each rank scores a share."""
    chunks = reporter.track("evaluate", runtime.my_chunks(len(truth), state.config.runtime.micro_batch))
    predicted = torch.zeros_like(truth, device=state.device)
    for chunk, scores in score_chunks(state, pixels, chunks, cache):
        predicted[chunk] = scores.argmax(1)
    return _tally(truth, runtime.add_up(predicted), state.classes, state.classifier.head.base_classes)


def _tally(truth: Tensor, predicted: Tensor, classes: Sequence[str], base_classes: int) -> Evaluation:
    right = predicted.cpu() == truth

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
