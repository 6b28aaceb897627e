"""The adapted layer in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def forward(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    """The three matmuls of a low-rank adapter, in the dtype of `x`."""
    dtype = x.dtype
    low_rank = F.linear(F.linear(x, a.to(dtype)), b.to(dtype))
    return F.linear(x, frozen.to(dtype), None if bias is None else bias.to(dtype)) + low_rank
