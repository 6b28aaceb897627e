"""Whether a later session's update beats no update, judged on images that it does not train on."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.inference import confidence, unseen
from ckpd_fast.state import State
from ckpd_fast.training import memory
from ckpd_fast.training.views import Views

FIRST_STEPS = 0.5
"""The share of the steps after which a session that shows no gain stops."""
_SHARES = {1.0: "all", 0.5: "half", 0.25: "a quarter"}
# Unfamiliar images usually gain from an update, and few are held out. So it gets the benefit of the doubt: so many
# standard errors.
_DOUBT, _DOUBT_TO_STOP = 0.5, 1.0
_OLD_IMAGES, _ROWS_COMPARED = 24, 512


class Verdict(NamedTuple):
    kept: float
    """The share of the update that the model keeps."""
    reason: str


FAMILIAR = Verdict(0.0, "The backbone is unchanged: the model already knows many images like these.")
TOO_FEW = Verdict(0.0, "The backbone is unchanged: no class has an image to spare for testing an update.")
SEPARATED = Verdict(0.0, "The backbone is unchanged: it already tells these classes apart.")
NO_GAIN = Verdict(0.0, "The backbone is unchanged: the first steps did not help on images kept out of training.")


def is_familiar(before: State, features: Tensor, labels: Tensor, images: int) -> bool:
    """Whether a session of so many `images` adds only a few more of a kind that the model knows well.

    Familiar images are those of the base session, and those of later sessions that were familiar in turn.
    They must outnumber the session's two to one, and be most of its images' nearest neighbours in other classes.
    """
    stored, device = before.classifier.memory, features.device
    familiar = torch.tensor([record["familiar"] for record in before.history])[confidence.sessions_of_classes(before)]
    if stored.counts.cpu()[familiar].sum() < 2 * images:
        return False
    old, familiar = (stored.samples, familiar[stored.owners.cpu()]) if len(stored.samples) else (stored.means, familiar)
    some = slice(None, None, 1 + len(labels) // _ROWS_COMPARED)
    points, rivals = F.normalize(torch.cat([features, old]).flatten(1), dim=1), labels[some, None] != labels
    likeness = points[: len(labels)][some] @ points.T
    likeness[:, : len(labels)].masked_fill_(~rivals.to(device), -torch.inf)
    # Each image has as many neighbours as the session has images of other classes.
    near = torch.arange(len(points)) < rivals.sum(1, keepdim=True).clamp(min=1)
    return bool(
        F.pad(familiar, (len(labels), 0))[likeness.argsort(1, descending=True).cpu()][near].float().mean() > 0.5
    )


class Update:
    """What training has added to these parameters since now."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._pairs = [(parameter, parameter.detach().clone()) for parameter in parameters]

    @torch.no_grad()
    def keep(self, share: float) -> None:
        for parameter, start in self._pairs:
            parameter.copy_(torch.lerp(start, parameter, share))

    @contextmanager
    def scaled(self, share: float) -> Iterator[None]:
        trained = Update([parameter for parameter, _ in self._pairs])
        self.keep(share)
        yield
        trained.keep(0.0)


class Trial:
    """A fifth of the session's images and of the exemplars, to be kept out of training and scored after it.

    The score is the probability of the right class, under a head that is fitted to the session's other images. With so
    few images, accuracy itself would seldom change.
    """

    def __init__(self, before: State, views: Views, lesson: memory.Lesson, features: Tensor, sample: Tensor) -> None:
        """`features` are those of all the session's images, and `sample` are enough of them to fit a head to."""
        self._before, self._views, self._lesson, self._features = before, views, lesson, features
        labels = views.labels(views.new)
        self._sample, self._folds = sample, unseen.folds_of(features.float().cpu(), labels, sample)
        # With few images some folds are empty.
        held = self._folds == min(self._folds[self._folds >= 0].tolist(), default=0)
        self.held_out, self._held = views.new[held], held[sample]
        self._new = sample[self._held]
        self._old, self._temperature, self._stopped = sample[:0], 0.0, False

    def obstacle(self) -> Verdict | None:
        """Why no update is worth trying, if that is clear before the first step."""
        if not len(self._new):
            return TOO_FEW
        for fold in self._folds[self._folds >= 0].unique():
            own, rest = (self._sample[(self._folds[self._sample] == fold) == side] for side in (True, False))
            scores = self._lesson.head_for(rest, self._features[rest])(self._features[own])
            if not scores.argmax(1).cpu().equal(self._views.labels(own)):
                return None
        return SEPARATED

    def spare_exemplars(self, odds: Tensor) -> Tensor:
        """Keep exemplars out of training too, and return them. `odds` are those of rehearsing each old class."""
        exemplars = self._views.exemplars[self._views.labels(self._views.exemplars).argsort(stable=True)]
        owners = self._views.labels(exemplars)
        # A class at risk cannot spare its only exemplar.
        exemplars = exemplars[(owners.bincount()[owners] > 1) | (odds[owners] <= odds.mean())]
        stride = max(unseen.FOLDS, math.ceil(len(exemplars) / _OLD_IMAGES))
        self._old = exemplars[stride - 1 :: stride]
        return self._old

    def goes_on(self) -> bool:
        """After the first steps. If it does not, that is the verdict."""
        self._stopped = not self.may_gain()
        return not self._stopped

    def may_gain(self) -> bool:
        """It looks at the session's own images, since the old ones have hardly moved so far."""
        baseline = self._chances_of_new(self._features[self._sample])
        gains = self._chances_of_new(self._views.features(self._sample, "judge")) - baseline
        return float(gains.mean()) + _DOUBT_TO_STOP * _error(gains) > 0

    def verdict(self, update: Update) -> Verdict:
        """The largest share of the update that does no worse than none. So few images cannot rank the shares."""
        if self._stopped:
            return NO_GAIN
        self._views.cache(self._old)
        with update.scaled(0.0):
            old = self._views.features(self._old, "judge")
        temperatures = self._temperatures(old)
        baseline = self._chances(self._features[self._sample], old, temperatures)
        # Each side counts by its number of classes.
        sizes = len(self._views.labels(self._views.new).unique()), len(self._before.classes)
        images = f"{len(self._new) + len(old)} images kept out of training"
        for share, words in _SHARES.items():
            with update.scaled(share):
                features = self._views.features(torch.cat([self._sample, self._old]), "judge")
            found = self._chances(features[: len(self._sample)], features[len(self._sample) :], temperatures)
            gains = [size * (now - then) for size, now, then in zip(sizes, found, baseline, strict=True) if len(now)]
            if sum(float(side.mean()) for side in gains) + _DOUBT * math.hypot(*map(_error, gains)) > 0:
                return Verdict(
                    share,
                    f"The backbone keeps {words} of its update, as judged on {images}. The mean probability of the "
                    f"right class went from {baseline[0].mean():.0%} to {found[0].mean():.0%} on the new ones.",
                )
        return Verdict(0.0, f"The backbone is unchanged: its update did not help on {images}.")

    def _temperatures(self, old: Tensor) -> Tensor:
        """For each old image. The model was fitted to them, so it is surer of them than of new images."""
        scores, labels = self._before.classifier.head(old).cpu(), self._views.labels(self._old)
        fits, sessions = confidence.fits(self._before), confidence.sessions_of_classes(self._before)[labels]
        temperatures = torch.empty(len(old))
        for session in sessions.unique().tolist():
            own, fit = sessions == session, fits[session]
            temperatures[own] = (
                fit.temperature * confidence.discount(scores[own], fit)
                if fit
                else confidence.temperature_for(scores, labels)
            )
        return temperatures

    @torch.no_grad()
    def _chances(self, features: Tensor, old: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of the right class for each held-out image, new and old. `features` are the sample's."""
        held = self._held
        head = self._lesson.head_for(self._sample[~held], features[~held])
        scores, labels = head(features[held]).cpu(), self._views.labels(self._new)
        # The first call is without the update, and all candidates share its temperature.
        self._temperature = self._temperature or confidence.temperature_for(scores, labels)
        logits = torch.cat([self._temperature * scores, temperatures[:, None] * head(old).cpu()])
        chances = logits.softmax(1).gather(
            1, self._views.labels(torch.cat([self._new, self._old[: len(old)]]))[:, None]
        )[:, 0]
        return chances[: len(labels)], chances[len(labels) :]

    def _chances_of_new(self, features: Tensor) -> Tensor:
        return self._chances(features, features[:0], torch.zeros(0))[0]


def _error(values: Tensor) -> float:
    """The standard error of their mean."""
    return float(values.std(correction=0)) / math.sqrt(len(values))
