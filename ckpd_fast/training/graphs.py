"""Replays a function of GPU tensors as a CUDA graph: one launch from the host, in place of hundreds."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

# Kernels compile and libraries set themselves up in the first calls, which a graph must not record.
_EAGER_CALLS = 2


class Graphed:
    """`function` must depend on nothing that changes but tensors: its arguments, and others that change in place.

    A graph holds the memory of a whole call, so only the latest shapes of the arguments have one. The results are
    overwritten by the next call.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._device, self._side = function, device, torch.cuda.Stream(device)
        self._calls: Counter[object] = Counter()
        self._captured: tuple[object, torch.cuda.CUDAGraph, list[Any], Any] | None = None
        self._failed = False

    def __call__(self, *arguments: Any) -> Any:
        if self._failed:
            return self._function(*arguments)
        leaves, structure = tree_flatten(arguments)
        key = structure, *((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves)
        if not self._captured or self._captured[0] != key:
            self._calls[key] += 1
            if self._calls[key] <= _EAGER_CALLS:
                return self._aside(lambda: self._function(*arguments))
            self._calls.clear()
            self._capture(key, leaves, structure)
        if not self._captured:
            return self._function(*arguments)
        _, graph, inputs, results = self._captured
        for kept, given in zip(inputs, leaves, strict=True):
            if isinstance(kept, torch.Tensor):
                kept.copy_(given)
        graph.replay()
        return results

    def _capture(self, key: object, leaves: list[Any], structure: Any) -> None:
        self._captured = None
        torch.cuda.empty_cache()  # the graph allocates apart, and nothing can be freed while it records
        graph, inputs = torch.cuda.CUDAGraph(), [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]

        def record() -> Any:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return self._function(*tree_unflatten(inputs, structure))
            finally:
                graph.capture_end()

        try:
            self._captured = key, graph, inputs, self._aside(record)
        except RuntimeError as error:
            self._failed = True
            reason = str(error).partition("\n")[0]
            warnings.warn(f"the step runs eagerly, since a CUDA graph cannot hold it: {reason}", stacklevel=1)

    def _aside(self, work: Callable[[], Any]) -> Any:
        """The default stream cannot be recorded."""
        main = torch.cuda.current_stream(self._device)
        self._side.wait_stream(main)
        try:
            with torch.cuda.stream(self._side):
                return work()
        finally:
            main.wait_stream(self._side)
