"""What a session is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpd_fast.data.decoding import Sample
from ckpd_fast.events import Callback


@dataclass(frozen=True)
class Request:
    """The fields without a note are the arguments of `Learner.learn`."""

    samples: Sequence[Sample]
    callback: Callback | None = None
    checkpoint: Path | None = None
    resume: bool = False
    extend: bool = False
    check: Sequence[Sample] | None = None
    max_drop: float | None = None
    rehearse: Sequence[Sample] = ()
    trust_labels: bool = False
    exemplars: int | None = None
    """Replaces the setting `session.exemplars`, for a benchmark whose protocol fixes it."""
    replaces: str | None = None
    """For a base session, the last session or edit of the stored model that it will replace."""
    source: Path | None = None
    """The folder of the samples, for messages."""

    def __post_init__(self) -> None:
        if self.max_drop is not None and self.check is None:
            raise ValueError("--max-drop has no effect without --check")
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise ValueError(f"--max-drop: expected percentage points from 0 to 100, got {self.max_drop}")

    @property
    def classes(self) -> set[str]:
        return {sample.label for sample in self.samples}
