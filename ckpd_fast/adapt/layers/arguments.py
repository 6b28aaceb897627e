"""Argument checks that the four calls share."""

from collections.abc import Collection, Iterable
from numbers import Integral


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{argument}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def check_type(argument: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{argument}: expected a {expected.__name__}, got {type(value).__name__}")


def check_count(argument: str, value: int, highest: int, limit: str) -> None:
    """Require an integer from 1 to `highest`; `limit` says where the upper end comes from."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument}: expected an integer, got {value!r}")
    if not 1 <= value <= highest:
        raise ValueError(f"{argument}: expected 1 to {highest} ({limit}), got {value}")


def listing(names: Iterable[str], limit: int = 12) -> str:
    """Names for an error message, cut short where a model has hundreds."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(map(repr, names[:limit])) + rest) or "none"
