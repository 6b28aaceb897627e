"""Predictions and accuracy."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast.ops._gemm import FastLinears
from ckpd_fast.sessions import world
from ckpd_fast.sessions.images import as_input
from ckpd_fast.sessions.state import State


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


@contextmanager
def _inference(state: State) -> Iterator[None]:
    routing = FastLinears() if state.device.type == "cpu" else nullcontext()
    with torch.no_grad(), world.autocast(state.config.runtime.eval_precision, state.device), routing:
        yield


def summarise(state: State, pixels: Tensor) -> Tensor:
    with _inference(state):
        return state.classifier.summarise(as_input(pixels, state.device))


def score(state: State, summaries: Tensor) -> Tensor:
    with _inference(state):
        return state.classifier.head(summaries)


def tally(truth: Tensor, predicted: Tensor, classes: Sequence[str], base_classes: int) -> Evaluation:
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
