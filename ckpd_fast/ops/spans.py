"""Lets a profiler see which layers a piece of work is for, where no module's forward pass shows it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

LISTENERS: list[Callable[[Sequence[str]], AbstractContextManager[object]]] = []


@contextmanager
def working_on(layers: Sequence[str]) -> Iterator[None]:
    """The block may run on any thread, beside others."""
    with ExitStack() as stack:
        for listener in LISTENERS:
            stack.enter_context(listener(layers))
        yield
