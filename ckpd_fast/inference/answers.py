"""Predictions for any number of images, in constant memory."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ckpd_fast.data.decoding import Sample
from ckpd_fast.inference.confidence import fit_calibration
from ckpd_fast.inference.scoring import Prediction, chunk_size, score_chunks
from ckpd_fast.state import State


class Answer(NamedTuple):
    """A `Prediction`, and how often such an answer is right for an image of a known class."""

    image: str
    label: str
    score: float
    probability: float


def answers(
    state: State, samples: Iterable[Sample], top_k: int, probability: bool, unknown: bool, skip_bad: bool
) -> Iterator[Any]:
    calibration = fit_calibration(state) if probability or unknown else None
    classes, prepare, samples = state.classes, state.classifier.backbone.preprocess, iter(samples)
    while chunk := list(islice(samples, chunk_size(state))):
        if skip_bad:
            chunk, pixels, errors = prepare.readable(chunk)
            for error in errors:
                warnings.warn(f"skipped: {error}", stacklevel=2)
            if not chunk:
                continue
        else:
            pixels = prepare.batch(chunk)
        ((_, scores),) = score_chunks(state, pixels.__getitem__, [slice(0, len(chunk))])
        values, numbers = scores.topk(min(top_k, len(classes)))
        fields = (
            [values, calibration.probabilities(scores).gather(1, numbers)] if calibration and probability else [values]
        )
        known = calibration.known(scores).tolist() if calibration and unknown else [True] * len(chunk)
        for sample, fits, best, *rows in zip(
            chunk, known, numbers.tolist(), *(f.tolist() for f in fields), strict=True
        ):
            for label, *figures in zip([classes[n] for n in best] if fits else [""], *rows, strict=False):
                yield (Answer if probability else Prediction)(sample.name, label, *figures)
