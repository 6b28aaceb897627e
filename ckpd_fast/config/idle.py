"""Settings that have no effect under the others. The schema marks each where it declares it."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class Idle:
    """Marks a setting, or a group of them, that does nothing when `test(config, the group that holds it)` is true."""

    reason: str
    test: Callable[[Any, Any], object]


def why_idle(config: BaseModel, key: str) -> str | None:
    """The reason why the setting with this dotted key does nothing, if there is one."""
    group: Any = config
    for name in key.split("."):
        if not isinstance(group, BaseModel):
            break
        for mark in type(group).model_fields[name].metadata:
            if isinstance(mark, Idle) and mark.test(config, group):
                return mark.reason
        group = getattr(group, name)
    return None


def warn_of_idle(config: BaseModel, keys: Iterable[str]) -> None:
    """One warning for each reason."""
    found: dict[str, list[str]] = {}
    for key in keys:
        if reason := why_idle(config, key):
            found.setdefault(reason, []).append(key)
    for reason, idle in found.items():
        warnings.warn(f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect: {reason}", stacklevel=4)
