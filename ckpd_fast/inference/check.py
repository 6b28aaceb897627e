"""`learn --check`: a session is kept only if the old classes still get their held-out images right."""

from collections.abc import Collection, Sequence
from typing import Any

from ckpd_fast.data.decoding import Sample, check_readable
from ckpd_fast.events import Callback
from ckpd_fast.inference import scoring
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State

MAX_DROP = 10.0


class Refused(ValueError):
    """The session ran to its end, and failed its check."""


class Check:
    """Scores the model before the session, so that a fault in the images is found before anything trains."""

    def __init__(
        self,
        state: State,
        samples: Sequence[Sample],
        taught: Collection[str],
        max_drop: float,
        callback: Callback | None,
    ) -> None:
        """`samples` may also hold images of the classes `taught` in this session."""
        if not 0 <= max_drop <= 100:
            raise ValueError(f"--max-drop: expected percentage points from 0 to 100, got {max_drop}")
        old = set(state.classes)
        scoring.class_numbers([*state.classes, *taught], samples)
        if not (of_old := [sample for sample in samples if sample.label in old]):
            raise ValueError("--check needs held-out images of classes that the model already knows, and found none")
        check_readable([sample for sample in samples if sample.label not in old])
        self._samples, self._max_drop, self._callback = samples, max_drop, callback
        self._before = _evaluate(state, of_old, callback)

    def passed_by(self, state: State) -> dict[str, Any]:
        """The figures for the session's record. Raises if an old class has lost too much."""
        before, after = self._before, _evaluate(state, self._samples, self._callback)
        # Rounded, so that one image in ten is a drop of exactly 10.
        drops = {name: round(was - after.per_class[name], 9) for name, was in before.per_class.items()}
        if hurt := sorted((name for name in drops if drops[name] > self._max_drop), key=lambda name: -drops[name]):
            falls = [
                f"{name} from {before.per_class[name]:.0f}% to {after.per_class[name]:.0f}% "
                f"(now mostly mistaken for {_main_rival(after, name)})"
                for name in hurt
            ]
            raise Refused(
                f"the session was refused, and the model is as it was. Held-out accuracy fell by more than "
                f"{self._max_drop:g} points for {listed(falls)}. Pass earlier images of these classes with --rehearse, "
                f"add images that show how the classes differ, or raise --max-drop"
            )
        right = sum(after.confusion[name].get(name, 0) for name in drops)
        return {
            "images": before.images,
            "classes": len(drops),
            "before": before.accuracy,
            "after": 100 * right / before.images,
            "largest_drop": max(0.0, *drops.values()),
        }


def _evaluate(state: State, samples: Sequence[Sample], callback: Callback | None) -> scoring.Evaluation:
    return scoring.tally(state, *scoring.classify(state, samples, callback))


def _main_rival(evaluation: scoring.Evaluation, name: str) -> str:
    return max((count, given) for given, count in evaluation.confusion[name].items() if given != name)[1]
