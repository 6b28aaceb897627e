"""`ckpd fit-confidence`: probabilities and the unknown threshold from images that the model was not trained on."""

import math
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.pixels import fingerprints
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.inference import confidence, scoring
from ckpd_fast.inference.confidence import Fit
from ckpd_fast.inference.wording import counted
from ckpd_fast.state import State

# A session's classes are fitted if the folder has this many images of them.
_FEWEST = 5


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
    """The classes of the sessions that had too few images."""

    def __init__(self, samples: Sequence[Sample], accept: float, callback: Callback | None) -> None:
        if not 0 < accept < 1:
            raise ValueError(f"--accept: expected a share above 0 and below 1, such as 0.95; got {accept:g}")
        self._samples, self._accept, self._callback = samples, accept, callback
        self._require_enough(len(samples))

    def applied_to(self, state: State) -> State:
        scores, labels = self._scored(state)
        sessions, fits = confidence.sessions_of_classes(state), confidence.fits(state)
        sizes = sessions[labels].bincount(minlength=len(fits))
        if sizes.max() < _FEWEST:
            raise ValueError(f"too few images: the classes of at least one session need {_FEWEST} between them")
        # Largest first, since the others borrow from those that are already fitted.
        fitted: list[Fit] = []
        for session in sizes.argsort(descending=True, stable=True)[: int((sizes >= _FEWEST).sum())].tolist():
            fitted.append(self._fit(scores, labels, sessions == session, state.classes, fitted))
            fits[session] = fitted[-1]
        changed = confidence.with_fits(state, fits)
        # As any edit, it gets a name, so that a learner opened earlier cannot undo it by saving.
        *earlier, last = changed.history
        changed = replace(
            changed, history=[*earlier, last | {"edits": [*last.get("edits", ()), uuid.uuid4().hex[:16]]}]
        )
        self.before, self.after = (figures(confidence.of(s).cpu(), scores, labels) for s in (state, changed))
        self.images = len(labels)
        self.passed_over = [name for name, size in zip(state.classes, sizes[sessions], strict=True) if size < _FEWEST]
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
        """Scores and labels, without the images that the model is known to have learned from."""
        samples, memory = self._samples, state.classifier.memory
        labels, prepare = scoring.class_numbers(state.classes, samples), state.classifier.backbone.preprocess
        # A model of an earlier release has no fingerprints, but its exemplars show a training folder for what it is.
        learned = torch.cat([memory.fingerprints.cpu(), fingerprints(memory.images)])
        trained = torch.zeros(len(samples), dtype=torch.bool)

        def pixels(chunk: slice) -> Tensor:
            images = prepare.batch(samples[chunk])
            trained[chunk] = torch.isin(fingerprints(images), learned)
            return images

        reporter = Reporter(self._callback, len(state.history) - 1, state.device)
        chunks = reporter.track("evaluate", runtime.chunks(len(samples), scoring.chunk_size(state)))
        scores = torch.cat([part.cpu() for _, part in scoring.score_chunks(state, pixels, chunks)])
        if names := [samples[number].name for number in trained.nonzero()[:, 0].tolist()]:
            unlisted = labels[trained][~torch.isin(labels[trained], memory.fingerprint_owners.cpu())]
            spoiled = trained | torch.isin(labels, unlisted)
            if spoiled.float().mean() >= 0.5:
                raise ValueError(
                    f"the model was trained on these images, such as {names[0]}, and they would give too high a "
                    "threshold. Use images that the model has never seen"
                )
            warnings.warn(
                f"left out {counted(int(spoiled.sum()), 'image')} that the model was trained on, such as {names[0]}",
                stacklevel=1,
            )
            scores, labels = scores[~spoiled], labels[~spoiled]
            self._require_enough(len(labels))
        return scores, labels


def figures(fitted: confidence.Confidence, scores: Tensor, labels: Tensor) -> Figures:
    probabilities, known = fitted(scores)
    return Figures(*(float(x.float().mean()) for x in (scores.argmax(1) == labels, probabilities.amax(1), known)))
