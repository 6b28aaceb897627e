"""Counts and lists of names, as they read in a sentence."""

from collections.abc import Sequence

_LISTED = 8


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def listed(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    if len(names) > _LISTED + 1:
        return f"{', '.join(names[:_LISTED])} and {len(names) - _LISTED:,} more"
    return ", ".join(names)
