"""Nested settings as dotted keys."""

from collections.abc import Mapping
from typing import Any


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The dotted keys under which two nested settings differ."""
    first, second = flatten(first), flatten(second)
    return [key for key in first | second if first.get(key) != second.get(key)]


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`. A value may itself hold nested settings."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merge(tree, value)
    return tree


def merge(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, Mapping):
            merged[key] = merge(below[key] if isinstance(below.get(key), Mapping) else {}, value)
        else:
            # TOML has no null.
            merged[key] = None if value == "none" else value
    return merged
