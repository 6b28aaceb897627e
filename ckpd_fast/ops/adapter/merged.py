"""The adapted layer by PyTorch's matmuls, in the cheapest order."""

import torch
from torch import Tensor

from ckpd_fast.ops.gemm import linear


def many(tokens: int, d_out: int, d_in: int) -> bool:
    """Forming W' + BA costs r·d_out·d_in once; going through the rank costs r·(d_out + d_in) a token."""
    return tokens * (d_out + d_in) > d_out * d_in


def forward(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    dtype = rows.dtype
    bias = None if bias is None else bias.to(dtype)
    if many(len(rows), *frozen.shape):
        wide = torch.promote_types(dtype, torch.float32)
        # In the layout of W', so that the backward pass, which gets it transposed, reads it in order too.
        change = linear(b.to(wide), a.to(wide).T) if frozen.stride(1) == 1 else linear(a.to(wide).T, b.to(wide)).T
        return linear(rows, change.add_(frozen).to(dtype), bias)
    return linear(rows, frozen.to(dtype), bias).add_(linear(linear(rows, a.to(dtype)), b.to(dtype)))
