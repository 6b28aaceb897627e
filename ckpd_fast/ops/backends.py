"""Each op's table of backends: which one fits a call, which one ran, and why."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

REFERENCE = "reference"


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


@dataclass(frozen=True)
class Backend(Generic[T]):
    code: T
    """What the op calls. All backends of one op have the same signature."""
    refusal: Callable[..., str | None] = lambda *_: None
    """From the call's tensors, why this backend cannot take them; None if it can."""
    auto_on: tuple[str, ...] | None = None
    """The kinds of device on which `"auto"` tries it; None for all. Elsewhere it runs only on request."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.reference_only = False
        self.last: dict[str, Choice] = {}
        self.recordings: list[dict[str, Choice]] = []


_thread = _Thread()
# Read only by `last_choices`, for ops that the asking thread has not run itself. No decision depends on it.
_last_anywhere: dict[str, Choice] = {}


@dataclass(frozen=True)
class Op(Generic[T]):
    name: str
    backends: Mapping[str, Backend[T]]
    """From the fastest to the reference."""
    failed: dict[tuple[str, str], str] = field(default_factory=dict)
    """Why `"auto"` avoids a backend on a kind of device. A fact about this machine, so entries are only added."""

    def pick(self, requested: str, *tensors: Tensor) -> T:
        """The code for one call. Call this inside the `torch.library` op, where `torch.compile` does not trace it."""
        if requested == "auto":
            choice = self._fastest(tensors)
        elif requested not in self.backends:
            names = ", ".join(map(repr, ("auto", *self.backends)))
            raise ValueError(f"backend: {self.name} has no backend {requested!r}; choose from {names}")
        elif refusal := self.backends[requested].refusal(*tensors):
            raise Unavailable(f"backend: {self.name} cannot run on {requested!r} here: {refusal}", refusal)
        else:
            choice = Choice(requested, "requested")
        for log in (_last_anywhere, _thread.last, *_thread.recordings):
            log[self.name] = choice
        return self.backends[choice.backend].code

    def _fastest(self, tensors: tuple[Tensor, ...]) -> Choice:
        if _thread.reference_only:
            return Choice(REFERENCE, "inside reference_only()")
        kind, passed_over = tensors[0].device.type, []
        for name, backend in self.backends.items():
            if backend.auto_on is None or kind in backend.auto_on:
                if not (refusal := self.failed.get((name, kind)) or backend.refusal(*tensors)):
                    break
                passed_over.append(f"{name}: {refusal}")
        return Choice(name, "; ".join(passed_over) or "the fastest backend")


def for_backward(requested: str) -> str:
    """The request to keep for a backward pass, which autograd may run on a thread that knows no `reference_only`."""
    return (
        REFERENCE if requested == "auto" and _thread.reference_only and not torch.compiler.is_compiling() else requested
    )


def last_choices() -> dict[str, Choice]:
    """The backend of each op's latest call, by op name: in this thread or, if it made none, in any other.

    Example:
        ```python
        ckpd.ops.causal_conv1d(torch.randn(2, 8, 100), torch.randn(8, 4))
        choice = ckpd.ops.last_choices()["causal_conv1d"]
        print(choice.backend, choice.reason)
        ```
    """
    return _last_anywhere | _thread.last


@contextmanager
def recording() -> Iterator[dict[str, Choice]]:
    """As `last_choices`, for only the calls that this thread makes inside the block."""
    log: dict[str, Choice] = {}
    _thread.recordings.append(log)
    try:
        yield log
    finally:
        _thread.recordings.pop()


@contextmanager
def reference_only() -> Iterator[None]:
    """Make `"auto"` pick the plain-PyTorch reference of every op, for this thread's calls and their gradients.

    Example:
        ```python
        with ckpd.ops.reference_only():
            y = ckpd.ops.causal_conv1d(torch.randn(2, 8, 100), torch.randn(8, 4))
        ```
    """
    before, _thread.reference_only = _thread.reference_only, True
    try:
        yield
    finally:
        _thread.reference_only = before
