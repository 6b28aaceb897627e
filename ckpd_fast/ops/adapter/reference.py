"""The adapted layer in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

Start = tuple[Tensor, Tensor] | None
"""B₀ (d_out, r) and A₀ (r, d_in), whose product is subtracted from the weight."""


def forward(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, start: Start = None) -> Tensor:
    """The three matmuls of a low-rank adapter, in the dtype of `x`."""
    dtype = x.dtype
    b, a = joined(b, a, start)
    low_rank = F.linear(F.linear(x, a.to(dtype)), b.to(dtype))
    return F.linear(x, frozen.to(dtype), None if bias is None else bias.to(dtype)) + low_rank


def joined(b: Tensor, a: Tensor, start: Start) -> tuple[Tensor, Tensor]:
    """BA − B₀A₀ as one product of twice the rank: (B − B₀) A + B₀ (A − A₀).

    Neither term is large, so half precision cancels no digits, and the product is exactly zero before training.
    """
    if start is None:
        return b, a
    return torch.cat([b - start[0], start[0]], 1), torch.cat([a, a - start[1]])
