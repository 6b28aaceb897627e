"""`learn --check`: a session is kept only if the old classes still get their held-out images right."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.pixels import Images
from ckpd_fast.events import Callback
from ckpd_fast.inference import scoring
from ckpd_fast.inference.contradictions import at_least
from ckpd_fast.inference.copies import held_out_only
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State

MAX_DROP = 10.0
# How seldom a drop of `max_drop` would lose as many images, for the loss to count.
_CHANCE = 0.05


class Refused(ValueError):
    """The session ran to its end, and failed its check."""


class Check:
    """Scores the model before the session, so that a fault in the images is found before anything trains."""

    def __init__(
        self,
        state: State,
        samples: Sequence[Sample],
        taught: Collection[str],
        trained_on: Sequence[Images],
        max_drop: float,
        callback: Callback | None,
    ) -> None:
        """`samples` may also hold images of the classes `taught` in this session, which play no part."""
        old = set(state.classes)
        scoring.class_numbers([*state.classes, *taught], samples)
        if not (of_old := [sample for sample in samples if sample.label in old]):
            raise ValueError("--check needs held-out images of classes that the model already knows, and found none")
        self._samples = held_out_only(state, of_old, "--check", trained_on)
        self._max_drop, self._callback = max_drop, callback
        self._truth, self._before = scoring.classify(state, self._samples, callback)
        right = int((self._before == self._truth).sum())
        if not self._beyond_chance(right, len(self._truth)) and max_drop < 100:
            raise ValueError(
                f"--check could not fail: the model gets only {right} of these {len(self._truth)} images right. "
                "Add held-out images, or look for misfiled ones with `ckpd audit`"
            )

    def passed_by(self, state: State) -> dict[str, Any]:
        """The figures for the session's record. Raises if an old class, or all together, have lost too much."""
        truth, after = scoring.classify(state, self._samples, self._callback)
        was, now = self._before == truth, after == truth
        sizes, lost = truth.bincount(), truth.bincount(was.double() - now.double()).long()
        drops = (100 * lost / sizes.clamp(min=1)).tolist()
        hurt = [
            number for number in truth.unique().tolist() if self._beyond_chance(int(lost[number]), int(sizes[number]))
        ]

        def fall(name: str, rows: Tensor) -> str:
            rival = state.classes[int(after[rows & was & ~now].mode().values)]
            figures = f"from {_percent(was[rows]):.0f}% to {_percent(now[rows]):.0f}%"
            return f"{name} {figures} (now mostly mistaken for {rival})"

        falls = [fall(state.classes[number], truth == number) for number in sorted(hurt, key=lambda n: -drops[n])]
        if not falls and self._beyond_chance(int(lost.sum()), len(truth)):
            falls = [fall("the old classes together", torch.ones_like(was))]
        if falls:
            rehearse = "pass earlier images of these classes with --rehearse, " if state.history[-1]["steps"] else ""
            raise Refused(
                f"the session was refused, and the model is as it was. Held-out accuracy fell by clearly more than "
                f"{self._max_drop:g} points for {listed(falls)}. To go on, {rehearse}add images that show how the "
                "classes differ, or raise --max-drop"
            )
        figures = {"before": _percent(was), "after": _percent(now), "largest_drop": max(0.0, *drops)}
        return {"images": len(truth), "classes": len(truth.unique()), "max_drop": self._max_drop} | figures

    def _beyond_chance(self, lost: int, images: int) -> bool:
        """A one-sided binomial test of a true drop of `max_drop`."""
        return at_least(lost, images, self._max_drop / 100) <= _CHANCE


def _percent(right: Tensor) -> float:
    return 100 * int(right.sum()) / len(right)
