"""Predictions and features for any number of images, in constant memory."""

import math
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpd_fast.data.decoding import Sample
from ckpd_fast.inference import confidence
from ckpd_fast.inference.scoring import Prediction, chunk_size, features_of, score_chunks
from ckpd_fast.state import State


class Answer(NamedTuple):
    """A `Prediction`, and how often such an answer is right for an image of a known class."""

    image: str
    label: str
    score: float
    probability: float


def predictions(
    state: State, samples: Iterable[Sample], top_k: int, probability: bool, unknown: bool, skip_bad: bool
) -> Iterator[Any]:
    """A `Prediction`, or with `probability` an `Answer`, for each of the `top_k` best classes of each image."""
    fitted = confidence.for_answers(state) if probability or unknown else None
    classes, thresholds = state.classes, fitted.thresholds if fitted and unknown else None
    for chunk, pixels in _decoded(state, samples, skip_bad):
        ((_, scores),) = score_chunks(state, pixels.__getitem__, [slice(0, len(chunk))], None, thresholds)
        values, numbers = scores.topk(min(top_k, len(classes)))
        columns, labelled = [values], [True] * len(chunk)
        if fitted:
            probabilities, known = fitted(scores)
            columns += [probabilities.gather(1, numbers)] if probability else []
            labelled = known.tolist() if unknown else labelled
        rows = zip(chunk, labelled, numbers.tolist(), *(column.tolist() for column in columns), strict=True)
        for sample, fits, best, *figures in rows:
            for row in zip([classes[number] for number in best] if fits else [""], *figures, strict=False):
                yield (Answer if probability else Prediction)(sample.name, *row)


def features(state: State, samples: Iterable[Sample]) -> Tensor:
    """One row for each image, on the CPU."""
    none = torch.empty(0, math.prod(state.classifier.head.summary_shape))
    chunks = (features_of(state, pixels).flatten(1).float().cpu() for _, pixels in _decoded(state, samples, False))
    return torch.cat([none, *chunks])


def _decoded(state: State, samples: Iterable[Sample], skip_bad: bool) -> Iterator[tuple[list[Sample], Tensor]]:
    prepare, samples = state.classifier.backbone.preprocess, iter(samples)
    while chunk := list(islice(samples, chunk_size(state))):
        if not skip_bad:
            yield chunk, prepare.batch(chunk)
            continue
        chunk, pixels, errors = prepare.readable(chunk)
        for error in errors:
            warnings.warn(f"skipped: {error}", stacklevel=3)
        if chunk:
            yield chunk, pixels
