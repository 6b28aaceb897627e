"""What a finished session says about the model: its confidence, and the classes that will be confused."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.inference import confidence, from_memory
from ckpd_fast.inference.confidence import Fit
from ckpd_fast.inference.unseen import Unseen
from ckpd_fast.state import State

# A pair of classes is reported when this share of one's images is expected to go to the other.
_CONFUSABLE = 0.08
_CLASSES_AT_ONCE = 512
_SETTLED = 3
# The mean of fewer images is noisier, and scores lower: by about so many deviations for each unit of handicap.
_LIFT = 1.0


def reviewed(before: State, after: State, unseen: Unseen | None) -> State:
    """`after` with the confidence of every session brought up to date, and its forecasts in its last record."""
    # With one or two classes a head has no centre yet, and its scores change too much for a fit to follow them.
    outgrown = len(before.classes) < min(_SETTLED, len(after.classes))
    fits: list[Fit | None] = [None] * len(after.history) if outgrown else [*carried_over(before, after), None]
    sessions = confidence.sessions_of_classes(after)
    if unseen:
        for session in sessions[unseen.labels].unique().tolist():
            own, earlier = Unseen(*(x[sessions[unseen.labels] == session] for x in unseen)), fits[session]
            if own.trusted.sum() < 2 or (earlier and earlier.source == confidence.HELD_OUT):
                continue
            found = _fitted(own, after.classes, [fit for fit in fits if fit])
            # A few extended classes cannot speak for a whole session that has no fit yet.
            whole = session == len(before.history) or 2 * len(own.labels.unique()) > (sessions == session).sum()
            fits[session] = _joined(earlier, found) if earlier else found if whole else None
    if outgrown and (newest := fits[-1]):
        fits = [fit or replace(newest, offsets={}) for fit in fits]
    after = confidence.with_fits(after, fits)
    after.history[-1]["confusable"] = _confusable(after, fits, unseen)
    right = (unseen.scores.argmax(1) == unseen.labels)[unseen.trusted] if unseen else None
    after.history[-1]["expected_accuracy"] = None if right is None else 100 * int(right.sum()) / len(right)
    return after


def _fitted(unseen: Unseen, classes: list[str], others: list[Fit]) -> Fit:
    scores, labels, trusted, handicaps = unseen
    offsets, met = confidence.class_offsets(scores, labels)
    accept = others[-1].accept if others else confidence.ACCEPT
    fit = confidence.fit_to(scores[trusted], labels[trusted], accept, confidence.TRAINING, others, met[trusted])
    lift = _LIFT * float(handicaps[trusted].mean()) * fit.spread
    named = {classes[number]: float(offsets[number]) for number in labels.unique().tolist()}
    return replace(fit, threshold=fit.threshold + lift, typical=fit.typical + lift, offsets=named)


def _joined(earlier: Fit, later: Fit) -> Fit:
    images = earlier.images + later.images
    keys = ("temperature", "threshold", "typical", "spread")
    mixed: dict[str, Any] = {
        key: (earlier.images * getattr(earlier, key) + later.images * getattr(later, key)) / images for key in keys
    }
    return replace(earlier, images=images, **mixed)


def carried_over(before: State, after: State) -> list[Fit | None]:
    """The earlier sessions' fits, with each threshold moved as that of their stored samples moves.

    More classes and another whitening change every score, and the images that the fits came from are gone. The
    temperatures stay: the model gets its samples right, so a close new rival would only make them surer.
    """
    fits, sessions, memory = confidence.fits(before), confidence.sessions_of_classes(before), before.classifier.memory
    if not (any(fits) and len(memory.owners)):
        return fits
    probed = torch.arange(0, len(sessions), 1 + len(sessions) // _CLASSES_AT_ONCE, device=before.device)
    (was, labels), (now, later_labels) = (
        [x.cpu() for x in from_memory.remembered_scores(state, probed)] for state in (before, after)
    )
    for session, fit in enumerate(fits):
        rows, later_rows = sessions[labels] == session, sessions[later_labels] == session
        if not fit or rows.sum() < 2:
            continue
        old, new = (
            confidence.fit_to(scores, own, fit.accept, fit.source, [])
            for scores, own in ((was[rows], labels[rows]), (now[later_rows], later_labels[later_rows]))
        )
        # Stored samples lose some of their optimism too, so they understate a rise. The larger estimate is the better.
        stretch = new.typical / old.typical - 1 if old.typical * new.typical > 0 else 0.0
        rise = (new.threshold - old.threshold) * min(1, abs(fit.typical) / max(abs(old.typical), 1e-9))
        threshold = fit.threshold + max(rise, stretch * fit.threshold)
        fits[session] = replace(fit, threshold=threshold, typical=fit.typical * (1 + stretch))
    return fits


def _confusable(state: State, fits: list[Fit | None], unseen: Unseen | None) -> list[dict[str, Any]]:
    """The pairs with a class of this session, in either direction, likeliest first."""
    record, classes, pairs = state.history[-1], state.classes, []
    names = {*record["new_classes"], *record["extended_classes"]}
    taught = torch.tensor([name in names for name in classes])
    for scores, labels, fit in _evidence(state, fits, unseen, taught):
        temperature = fit.temperature if fit else confidence.temperature_for(scores, labels)
        present, own, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = scores.new_zeros(len(present), len(classes)).index_add_(0, own, (temperature * scores).softmax(1))
        shares = (sums / counts[:, None]).scatter(1, present[:, None], 0) * (taught[present, None] | taught)
        for row, rival in (shares >= _CONFUSABLE).nonzero().tolist():
            pairs.append({"class": classes[present[row]], "with": classes[rival], "share": float(shares[row, rival])})
    return sorted(pairs, key=lambda pair: -pair["share"])


def _evidence(
    state: State, fits: list[Fit | None], unseen: Unseen | None, taught: Tensor
) -> Iterator[tuple[Tensor, Tensor, Fit | None]]:
    """Scores and labels of images of one session's classes at a time, with that session's fit."""
    sessions = confidence.sessions_of_classes(state)
    # An old class without samples would cost a pass of the backbone in every session.
    wanted = taught.index_fill(0, state.classifier.memory.owners.cpu(), True)
    if unseen:
        wanted[unseen.labels] = False
        for session in sessions[unseen.labels].unique().tolist():
            rows = sessions[unseen.labels] == session
            yield unseen.scores[rows], unseen.labels[rows], fits[session]
    for part in runtime.chunks(int(wanted.sum()), _CLASSES_AT_ONCE):
        found = from_memory.remembered_scores(state, wanted.nonzero()[part, 0].to(state.device))
        for session in sessions[found[1].cpu()].unique().tolist():
            scores, labels = (x.cpu()[sessions[found[1].cpu()] == session] for x in found)
            fit = fits[session]
            yield scores * confidence.discount(scores, fit) if fit else scores, labels, fit
