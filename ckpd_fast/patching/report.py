"""What `patch` changed, and what it left."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(repr=False)
class PatchReport:
    """It prints as a summary."""

    changed: dict[str, str] = field(default_factory=dict)
    """What runs in each module's place, by the module's name."""
    left: dict[str, str] = field(default_factory=dict)
    """Why a layer that might have been changed was not."""
    error: float | None = None
    """How far the outputs on the batches moved, as a share of how much they vary. None if they were not compared."""

    def __repr__(self) -> str:
        lines = [*_grouped("Changed", self.changed), *_grouped("Left", self.left)] or ["There was nothing to change."]
        if self.error is not None:
            lines.append(f"The outputs on the batches moved by {self.error:.1%} of their spread.")
        return "\n".join(lines)


def _grouped(title: str, entries: Mapping[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, text in entries.items():
        groups[text].append(name or "the model itself")
    rows = [f"{len(names):5}  {text} ({names[0]}{', …' * (len(names) > 1)})" for text, names in groups.items()]
    return [f"{title}:", *rows] if rows else []
