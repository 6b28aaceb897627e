"""Each op's table of backends: which one fits a call, which one ran, and why."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ckpd_fast.ops import tuning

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
    slower: Callable[..., str | None] = lambda *_: None
    """From the call's tensors, why a later backend is likely to be faster. A tuned table overrules it."""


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
    vetted: set[torch.device] = field(default_factory=set)
    """The GPUs on which its kernels have been checked."""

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
        first, passed_over = tensors[0], []
        if first.is_cuda and first.device not in self.vetted:
            from ckpd_fast.ops.selfcheck import vet  # which imports every op

            vet(self, first.device)
        kind = first.device.type
        for default in self.automatic(kind):
            if not (why := self._refusal(default, kind, tensors) or self.backends[default].slower(*tensors)):
                break
            passed_over.append(f"{default}: {why}")
        else:
            default = REFERENCE
        able = (name for name in self.automatic(kind) if not self._refusal(name, kind, tensors))
        name = tuning.choose(self.name, able, default, first.device, first.dtype, _sizes(tensors))
        if name != default:
            return Choice(name, "the fastest when `ckpd tune` timed them")
        return Choice(name, "; ".join(passed_over) or "the fastest backend")

    def automatic(self, kind: str) -> list[str]:
        """The backends that `"auto"` tries on a kind of device."""
        return [name for name, backend in self.backends.items() if backend.auto_on is None or kind in backend.auto_on]

    def _refusal(self, name: str, kind: str, tensors: tuple[Tensor, ...]) -> str | None:
        return self.failed.get((name, kind)) or self.backends[name].refusal(*tensors)


def _sizes(tensors: tuple[Tensor, ...]) -> tuple[int, ...]:
    """The first tensor's elements, and the rows and columns of the next two, by which a table finds a like call."""
    sizes = [tensors[0].numel()]
    for tensor in tensors[1:3]:
        columns = tensor.shape[-1] if tensor.ndim else 1
        sizes += tensor.numel() // max(columns, 1), columns
    return tuple(sizes)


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
