"""Runs a function of GPU tensors as a CUDA graph: one launch from the host, in place of hundreds."""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

# Kernels compile and libraries set themselves up in the first calls, which a graph must not record.
_EAGER_CALLS = 2
_WAIT = "called a synchronizing"  # as PyTorch's warning begins


class Graphed:
    """`function` must depend on nothing that changes but tensors: its arguments, and others that change in place.

    A graph holds the memory of a whole call, so only the latest shapes of the arguments have one. The results are
    overwritten by the next call. A method is held weakly, so that its owner frees that memory as soon as it is dropped.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._held: Callable[[], Any] = weakref.WeakMethod(function) if inspect.ismethod(function) else lambda: function
        self._device, self._side = device, torch.cuda.Stream(device)
        self._calls: Counter[object] = Counter()
        self._captured: tuple[object, torch.cuda.CUDAGraph, list[Any], Any] | None = None
        self._waits = False

    def __call__(self, *arguments: Any) -> Any:
        function = self._held()
        if self._waits:
            return function(*arguments)
        leaves, structure = tree_flatten(arguments)
        key = structure, *((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves)
        if not self._captured or self._captured[0] != key:
            self._calls[key] += 1
            if self._calls[key] < _EAGER_CALLS:
                return self._aside(lambda: function(*arguments))
            if self._calls[key] == _EAGER_CALLS:
                return self._aside(lambda: self._watch_for_waits(function, arguments))
            self._calls.clear()
            self._captured = None  # frees the last graph's memory for the next
            self._captured = key, *self._capture(function, leaves, structure)
        _, graph, inputs, results = self._captured
        for kept, given in zip(inputs, leaves, strict=True):
            if isinstance(kept, torch.Tensor):
                kept.copy_(given)
        graph.replay()
        return results

    def _watch_for_waits(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """A call that waits for the GPU cannot be recorded, and PyTorch does not recover from a failed recording."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode(max(before, 1))
            try:
                results = function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits = [warning for warning in caught if str(warning.message).startswith(_WAIT)]
        for warning in caught:
            if before or warning not in waits:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        if waits:
            self._waits, place = True, f"{waits[0].filename}:{waits[0].lineno}"
            warnings.warn(f"the step runs eagerly, not as a CUDA graph, since {place} waits for the GPU", stacklevel=1)
        return results

    def _capture(
        self, function: Callable[..., Any], leaves: list[Any], structure: Any
    ) -> tuple[torch.cuda.CUDAGraph, list[Any], Any]:
        torch.cuda.empty_cache()  # the graph allocates apart, and nothing can be freed while it records
        graph, inputs = torch.cuda.CUDAGraph(), [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]

        def record() -> Any:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return function(*tree_unflatten(inputs, structure))
            finally:
                graph.capture_end()

        try:
            return graph, inputs, self._aside(record)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise RuntimeError(
                f"the training step could not be recorded as a CUDA graph ({reason}); set runtime.cuda_graph=false"
            ) from error

    def _aside(self, work: Callable[[], Any]) -> Any:
        """The default stream cannot be recorded."""
        main = torch.cuda.current_stream(self._device)
        self._side.wait_stream(main)
        try:
            with torch.cuda.stream(self._side):
                return work()
        finally:
            main.wait_stream(self._side)
