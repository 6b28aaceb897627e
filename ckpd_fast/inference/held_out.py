"""`ckpd fit-confidence`: probabilities and the unknown threshold from images that the model was not trained on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.decoding import Sample
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.inference import confidence, scoring
from ckpd_fast.inference.confidence import Fit
from ckpd_fast.inference.contradictions import refusal, refuse_contradictions
from ckpd_fast.inference.copies import held_out_only
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State, with_edit

# A session's classes are fitted if the folder has this many images, of most of them or of very many.
_FEWEST, _MANY_CLASSES = 5, 20
# At this accuracy, or at that of guessing, the labels are likelier to be wrong than the model.
_HOPELESS = 0.05


class Figures(NamedTuple):
    """Shares of the held-out images, from 0 to 1."""

    accuracy: float
    probability: float
    labelled: float


class HeldOutFit:
    """The fit to one folder. Once it is `applied_to` a model, its attributes say what changed."""

    before: Figures
    after: Figures
    images: int
    passed_over: list[str]
    """The classes of the sessions that had too few images or classes."""

    def __init__(self, samples: Sequence[Sample], accept: float, trust_labels: bool, callback: Callback | None) -> None:
        if not 0 < accept < 1:
            raise ValueError(f"--accept: expected a share above 0 and below 1, such as 0.95; got {accept:g}")
        self._samples, self._accept, self._trust_labels, self._callback = samples, accept, trust_labels, callback
        self._require_enough(len(samples))

    def applied_to(self, state: State) -> State:
        scores, labels = self._scored(state)
        sessions, fits = confidence.sessions_of_classes(state), confidence.fits(state)
        counts = labels.bincount(minlength=len(sessions))
        if not (covered := [number for number in range(len(fits)) if _speak_for(counts[sessions == number])]):
            lacking = [name for name, count in zip(state.classes, counts, strict=True) if count < counts.max() / 4]
            raise ValueError(
                f"too few images or classes: the classes of a session share one fit, which needs {_FEWEST} images and "
                f"most of those classes. Add images{f' of {listed(lacking)}' if lacking else ''}"
            )
        # Largest first, since the others borrow from those that are already fitted.
        fitted: list[Fit] = []
        for session in sorted(covered, key=lambda number: -int(counts[sessions == number].sum())):
            fitted.append(self._fit(scores, labels, sessions == session, state.classes, fitted))
            fits[session] = fitted[-1]
        changed = confidence.with_fits(state, fits)
        changed = replace(changed, history=with_edit(changed.history, "fit-confidence"))
        self.before, self.after = (figures(confidence.of(s).cpu(), scores, labels) for s in (state, changed))
        self.images = len(labels)
        self.passed_over = [
            name for name, own in zip(state.classes, sessions.tolist(), strict=True) if own not in covered
        ]
        return changed

    def _fit(self, scores: Tensor, labels: Tensor, members: Tensor, classes: list[str], others: list[Fit]) -> Fit:
        """For the session whose classes are `members`."""
        chosen, own = scores.argmax(1), members[labels]
        offsets, met = confidence.class_offsets(scores[own], labels[own])
        met = offsets[chosen].masked_scatter(own, met)
        # An image takes the fit of its best class, which need not be its true one.
        rows = members[chosen] if members[chosen].sum() >= _FEWEST else own
        fit = confidence.fit_to(scores[rows], labels[rows], self._accept, confidence.HELD_OUT, others, met[rows])
        return replace(fit, offsets={classes[number]: float(offsets[number]) for number in labels[own].tolist()})

    def _require_enough(self, images: int) -> None:
        if images < (needed := max(_FEWEST, math.ceil(self._accept / (1 - self._accept) - 1e-9))):
            raise ValueError(
                f"too few images: a threshold that accepts {100 * self._accept:g}% needs at least {needed} held-out "
                f"images, and there are {images}. Add images, or lower --accept"
            )

    def _scored(self, state: State) -> tuple[Tensor, Tensor]:
        """Scores and labels, without the images that the model has learned from."""
        samples = held_out_only(state, self._samples, "fit-confidence")
        self._require_enough(len(samples))
        labels, prepare = scoring.class_numbers(state.classes, samples), state.classifier.backbone.preprocess
        reporter = Reporter(self._callback, len(state.history) - 1, state.device)
        chunks = reporter.track("evaluate", runtime.chunks(len(samples), scoring.chunk_size(state)))
        scored = scoring.score_chunks(state, lambda chunk: prepare.batch(samples[chunk]), chunks)
        scores = torch.cat([part.cpu() for _, part in scored])
        if not self._trust_labels:
            refuse_contradictions(state, scores, labels, "these images")
            accuracy = float((scores.argmax(1) == labels).float().mean())
            if scores.shape[1] > 1 and accuracy <= max(1 / scores.shape[1], _HOPELESS):
                raise ValueError(refusal(f"the model gets only {accuracy:.0%} of these images right"))
        return scores, labels


def _speak_for(sizes: Tensor) -> bool:
    """Whether so many images of each class of a session speak for all of its classes."""
    if sizes.sum() < _FEWEST:
        return False
    # The second figure is as many classes of equal size as would be as varied.
    present, effective = int(sizes.count_nonzero()), float(sizes.sum().square() / sizes.square().sum())
    return effective >= _MANY_CLASSES or (2 * present > len(sizes) and 4 * effective > len(sizes))


def figures(fitted: confidence.Confidence, scores: Tensor, labels: Tensor) -> Figures:
    probabilities, known = fitted(scores)
    return Figures(*(float(x.float().mean()) for x in (scores.argmax(1) == labels, probabilities.amax(1), known)))
