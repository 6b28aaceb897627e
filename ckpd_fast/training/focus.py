"""Importance sampling within a batch: only the rows that the model gets wrong need a backward pass."""

import torch
from torch import Tensor

# Every row keeps some chance, which bounds its weight.
_FLOOR = 0.02


def sample_rows(losses: Tensor, count: int, offset: float) -> tuple[Tensor, Tensor]:
    """`count` distinct rows, and weights under which their mean gradient is, in expectation, that of all rows.

    Under cross-entropy a row's gradient grows as 1 − exp(−loss), and so does its chance. `offset` is uniform in [0, 1).
    """
    sizes = _FLOOR - (-losses.double().nan_to_num(1e9).clamp(min=0)).expm1()
    # The scale at which the chances, each capped at 1, add up to `count`.
    tails = sizes.sort().values.cumsum(0).flip(0)[:count]
    chances = (sizes * ((count - torch.arange(count)) / tails).max()).clamp(max=1)
    rows = torch.searchsorted(chances.cumsum(0), torch.arange(count).double() + offset, right=True)
    rows = rows.clamp(max=len(losses) - 1)
    return rows, (count / len(losses) / chances[rows]).float()
