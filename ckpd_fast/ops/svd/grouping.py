"""Group matrices into batches that one eigensolver call can take, within a memory budget."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

DEFAULT_MEMORY_BUDGET = 4 << 30
# LAPACK takes one matrix at a time, and half of its work is serial. So there, matrices run side by side on threads.
_UNBATCHED = ("cpu",)
# Below this short side, Python takes longer than LAPACK.
_THREADED_SIDE = 128
_setting_threads = threading.Lock()


def working_bytes(matrix: Tensor) -> int:
    """Scratch memory for one matrix: itself, its Gram matrix, and the eigensolver's copy and workspace, in float64."""
    return 8 * (matrix.numel() + 4 * min(matrix.shape) ** 2)


def map_batches(solve: Callable[[list[int]], Sequence[T]], like: Sequence[Tensor], memory_budget: int) -> list[T]:
    """Call `solve(indices)` on batches that cover `like`, and return its results in the order of `like`.

    Only the shapes and devices of `like` are read, so `solve` can build each matrix when its turn comes. A batch has
    one device and one short side. Those that run at once fit `memory_budget` bytes; a larger matrix runs alone.
    """
    groups = defaultdict(list)
    for index, matrix in enumerate(like):
        groups[matrix.device, min(matrix.shape)].append(index)

    def run(batch: list[int]) -> Sequence[T]:
        with torch.no_grad(), torch.autocast(like[batch[0]].device.type, enabled=False):
            return solve(batch)

    results: dict[int, T] = {}
    for (device, side), indices in groups.items():
        size, at_once = max(1, memory_budget // max(working_bytes(like[index]) for index in indices)), 1
        if device.type in _UNBATCHED:
            size, at_once = 1, min(size, len(indices), torch.get_num_threads()) if side >= _THREADED_SIDE else 1
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        found = map(run, batches) if at_once == 1 else _side_by_side(run, batches, at_once)
        results.update(zip(indices, (result for batch in found for result in batch), strict=True))
    return [results[index] for index in range(len(like))]


def _side_by_side(run: Callable[[list[int]], T], batches: list[list[int]], workers: int) -> Iterable[T]:
    """The workers share out the caller's threads."""
    threads, ready = torch.get_num_threads(), threading.Barrier(workers)

    def take_share(_: int) -> None:
        ready.wait()  # so that each worker gets one of these calls
        torch.get_num_threads()  # a thread's first use of torch sets its count
        torch.set_num_threads(threads // workers)

    with ThreadPoolExecutor(workers) as pool:
        # Each thread has its own count, but the last one set is also what new threads start with.
        with _setting_threads:
            list(pool.map(take_share, range(workers)))
            torch.set_num_threads(threads)
        return list(pool.map(run, batches))
