"""What a session tells its callback, and the clock of its stages."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ckpd_fast.runtime import rank, synchronize

T = TypeVar("T")

Callback = Callable[[dict[str, Any]], None]
"""Takes one event. Its `"kind"` is `"step"`, `"session"` or `"progress"`; `docs/own-data.md` lists the other keys."""


class Reporter:
    """Sends one session's events from rank 0, and times its stages."""

    def __init__(self, callback: Callback | None, session: int, device: torch.device) -> None:
        self._callback = callback if rank() == 0 else None
        self._session = session
        self._device = device
        self.seconds: dict[str, float] = defaultdict(float)

    def emit(self, kind: str, **fields: Any) -> None:
        if self._callback:
            self._callback({"kind": kind, "session": self._session, **fields})

    def note(self, text: str) -> None:
        """Tell the user what was found or decided, in a whole sentence. The command line prints it."""
        # It travels as progress, since callbacks take any kind that they do not know for a finished session.
        self.emit("progress", stage="note", done=1, total=1, text=text)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronize(self._device)
        self.seconds[name] += time.perf_counter() - start

    def track(self, name: str, items: Sequence[T]) -> Iterator[T]:
        """Yield the items as a stage, with an event after each."""
        with self.stage(name):
            for done, item in enumerate(items, 1):
                yield item
                self.emit("progress", stage=name, done=done, total=len(items))
