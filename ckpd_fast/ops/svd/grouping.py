"""Group matrices into batches that one eigensolver call can take, within a memory budget."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

DEFAULT_MEMORY_BUDGET = 4 << 30
# LAPACK takes one matrix at a time, so a batch would only push it out of the cache.
_UNBATCHED = ("cpu",)


def working_bytes(matrix: Tensor) -> int:
    """Scratch memory for one matrix: itself, its Gram matrix, and the eigensolver's copy and workspace, in float64."""
    return 8 * (matrix.numel() + 4 * min(matrix.shape) ** 2)


def map_batches(solve: Callable[[list[int]], Sequence[T]], like: Sequence[Tensor], memory_budget: int) -> list[T]:
    """Call `solve(indices)` on batches that cover `like`, and return its results in the order of `like`.

    Only the shapes and devices of `like` are read, so `solve` can build each matrix when its turn comes. A batch has
    one device and one short side, and fits `memory_budget` bytes; a matrix too large for that runs alone.
    """
    groups = defaultdict(list)
    for index, matrix in enumerate(like):
        groups[matrix.device, min(matrix.shape)].append(index)
    results: dict[int, T] = {}
    for (device, _), indices in groups.items():
        size = max(1, memory_budget // max(working_bytes(like[index]) for index in indices))
        if device.type in _UNBATCHED:
            size = 1
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for start in range(0, len(indices), size):
                batch = indices[start : start + size]
                results.update(zip(batch, solve(batch), strict=True))
    return [results[index] for index in range(len(like))]
