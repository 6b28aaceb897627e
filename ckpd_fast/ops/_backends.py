"""Backend choice: which implementation of an op runs, and why."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

REFERENCE = "reference"

Refusal = Callable[[], str | None]
"""Says why a backend cannot take the call at hand, or returns None when it can."""


class Unavailable(ValueError):
    """A backend was forced that cannot take the call."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Choice:
    """The backend that an op ran on, and the reason it was picked."""

    backend: str
    reason: str


_last: dict[str, Choice] = {}
_disabled: dict[tuple[str, str, str], str] = {}
# Not thread-local: autograd runs CUDA backward passes on threads of its own.
_reference_only = False


def choose(op: str, requested: str, device: torch.device, candidates: Mapping[str, Refusal]) -> str:
    """Pick the backend for one call. `candidates` run from fastest to slowest; the reference always comes last.

    Call this inside the `torch.library` op, where `torch.compile` does not trace it.
    """
    if requested == "auto":
        choice = _fastest(op, device, candidates)
    elif requested == REFERENCE or requested in candidates:
        if requested != REFERENCE and (refusal := candidates[requested]()):
            raise Unavailable(f"backend: {op} cannot run on {requested!r} here: {refusal}", refusal)
        choice = Choice(requested, "requested")
    else:
        names = ", ".join(repr(name) for name in ("auto", *candidates, REFERENCE))
        raise ValueError(f"backend: {op} has no backend {requested!r}; choose from {names}")
    _last[op] = choice
    return choice.backend


def _fastest(op: str, device: torch.device, candidates: Mapping[str, Refusal]) -> Choice:
    if _reference_only:
        return Choice(REFERENCE, "inside reference_only()")
    passed_over: list[str] = []
    for name, refuse in candidates.items():
        refusal = _disabled.get((op, name, device.type)) or refuse()
        if refusal is None:
            return Choice(name, "; ".join(passed_over) or "the fastest backend")
        passed_over.append(f"{name}: {refusal}")
    return Choice(REFERENCE, "; ".join(passed_over))


def disable(op: str, backend: str, device: torch.device, reason: str) -> None:
    """Keep `"auto"` away from a backend on this kind of device for the rest of the process."""
    _disabled[op, backend, device.type] = reason


def last_choices() -> dict[str, Choice]:
    """The backend of each op's latest call in this process, by op name."""
    return dict(_last)


def forget_choices() -> None:
    """Empty `last_choices`, so that it describes only the calls that follow."""
    _last.clear()


@contextmanager
def reference_only() -> Iterator[None]:
    """Make `"auto"` pick the plain-PyTorch reference of every op, in all threads."""
    global _reference_only
    before, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = before
