"""A table from names to the things that a config can name, which users may add to."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """A name keeps its meaning unless `replace` asks otherwise, and a built-in name always does."""

    def __init__(self, kind: str, built_in: Mapping[str, T]) -> None:
        self._kind, self._built_in, self._entries = kind, frozenset(built_in), dict(built_in)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    def add(self, name: str, entry: T, replace: bool) -> None:
        if not isinstance(name, str) or not name.replace("-", "_").isidentifier() or name.lower() in ("none", "null"):
            raise ValueError(f"name: expected letters, digits, _ and -, and not none or null; got {name!r}")
        if name in self._built_in:
            raise ValueError(f"name: {name!r} is a built-in {self._kind}; choose another name")
        if replace:
            self._entries[name] = entry
        elif self._entries.setdefault(name, entry) is not entry:
            raise ValueError(f"name: a {self._kind} called {name!r} is already registered; pass replace=True")

    def find(self, argument: str, name: str) -> T:
        """`argument` is the setting or parameter that gave the name."""
        if name not in self._entries:
            known = ", ".join(map(repr, self)) or "those registered (none)"
            raise ValueError(
                f"{argument}: expected one of {known}, got {name!r}. A {self._kind} of your own "
                f"must be registered first: import its file, or run `ckpd --plugin FILE`"
            )
        return self._entries[name]
