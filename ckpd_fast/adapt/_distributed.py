"""Share calibration and decomposition among the ranks of the default process group."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ckpd_fast.adapt._layers import Layer
from ckpd_fast.adapt.calibration.sums import MOMENTS, Key
from ckpd_fast.runtime import failing_together, gather

T = TypeVar("T")


def reduce_sums(totals: dict[Key, Tensor], images: int, layers: Mapping[str, Layer]) -> tuple[dict[Key, Tensor], int]:
    """Every rank's sums and image counts added up. A rank may lack some sums, or all of them."""
    reports = gather((images, {key: tuple(total.shape) for key, total in totals.items()}))
    shapes = {key: shape for _, report in reports for key, shape in report.items()}
    reduced = {}
    for key, shape in shapes.items():
        weight, dtype = layers[key[1][0]].weight, torch.float64 if key[0] == MOMENTS else torch.float32
        reduced[key] = totals[key] if key in totals else weight.new_zeros(shape, dtype=dtype)
    for work in [dist.all_reduce(total, async_op=True) for total in reduced.values()]:
        work.wait()
    return reduced, sum(count for count, _ in reports)


def divide(work: Callable[[list[str]], list[T]], weights: Mapping[str, Tensor]) -> list[T]:
    """`work` on the names of `weights`, a share on each rank. The results must be on the CPU. Every rank gets all."""
    # Dealing from the largest down evens out the load.
    dealt = sorted(weights, key=lambda name: -weights[name].numel())
    with failing_together(True):
        share = dealt[dist.get_rank() :: dist.get_world_size()]
        mine = dict(zip(share, work(share), strict=True))
    results = {name: result for part in gather(mine) for name, result in part.items()}
    return [results[name] for name in weights]
