"""The mean and variance of each channel of a layer's input, gathered without waiting for the device.

Each input's variance is taken about its own mean. Inputs are then added up as Σ 1, Σ x and Σ x² in float64, which has
the digits to take a large mean out again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")

# Elements that a CPU centres at a time, so that they stay in its cache.
_PIECE = 1 << 16


class Moments(NamedTuple):
    rows: Tensor
    """0-dim."""
    mean: Tensor
    variance: Tensor


def measure(x: Tensor, padding: Tensor | None) -> Moments:
    """Of the rows of `x` (..., d), in float32. Those that `padding` (..., 1) marks must be zero, and are left out."""
    x = x.reshape(-1, x.shape[-1])
    kept = None if padding is None else ~padding.reshape(-1, 1)
    rows = x.new_full((), len(x), dtype=torch.int64) if kept is None else kept.sum()
    if kept is None and not x.is_cpu:
        variance, mean = torch.var_mean(x.float(), dim=0, correction=0)
        return Moments(rows, mean, variance)
    # A CPU's `var_mean` is not vectorised, and no device's takes a mask.
    divisor = rows.clamp_min(1)
    mean = x.sum(0, dtype=torch.float32) / divisor
    step = max(1, min(len(x), _PIECE // len(mean)) if x.is_cpu else len(x))
    squares = mean.new_zeros(step, len(mean))
    for start in range(0, len(x), step):
        centred = x[start : start + step] - mean
        if kept is not None:
            centred *= kept[start : start + step]
        squares[: len(centred)].addcmul_(centred, centred)
    return Moments(rows, mean, squares.sum(0) / divisor)


def to_sums(found: list[Moments]) -> Iterator[tuple[int, Tensor]]:
    """Each one's index, with its Σ 1, Σ x and Σ x² as (3, d) float64."""
    for indices in _alike({index: moments.mean for index, moments in enumerate(found)}):
        rows, mean, variance = (torch.stack(part).double() for part in zip(*(found[i] for i in indices), strict=True))
        sums = torch.stack([torch.ones_like(mean), mean, variance.addcmul_(mean, mean)], 1).mul_(rows[:, None, None])
        yield from zip(indices, sums, strict=True)


def from_sums(sums: Mapping[K, Tensor]) -> dict[K, Moments]:
    """Keys that share their sums share their moments."""
    distinct, found = {id(total): total for total in sums.values()}, dict[int, Moments]()
    for keys in _alike(distinct):
        rows, first, second = torch.stack([distinct[key] for key in keys]).unbind(1)
        mean = first / rows.clamp_min(1)
        variance = (second / rows.clamp_min(1) - mean.square()).clamp_min(0)
        found.update(zip(keys, map(Moments, rows[:, 0].long(), mean.float(), variance.float()), strict=True))
    return {key: found[id(total)] for key, total in sums.items()}


def _alike(tensors: Mapping[int, Tensor]) -> list[list[int]]:
    """The keys in groups whose tensors stack, so that launches do not grow with the number of layers."""
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.device, tensor.shape].append(key)
    return list(groups.values())
