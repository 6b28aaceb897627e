"""The adapted layer by PyTorch's matmuls, in the cheapest order."""

import torch
from torch import Tensor

from ckpd_fast.ops.gemm import linear


def many_tokens(tokens: int, d_out: int, d_in: int) -> bool:
    """Forming W' + BA costs r·d_out·d_in once; going through the rank costs r·(d_out + d_in) a token."""
    return tokens * (d_out + d_in) > d_out * d_in


def forward(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    route = at_once if many_tokens(rows.numel() // rows.shape[-1], *frozen.shape) else through_rank
    return route(rows, frozen, b, a, None if bias is None else bias.to(rows.dtype))


def at_once(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    # In the layout of W', so that the backward pass, which gets it transposed, reads it in order too.
    change = linear(b.to(wide), a.to(wide).T) if frozen.stride(1) == 1 else linear(a.to(wide).T, b.to(wide)).T
    return linear(rows, change.add_(frozen).to(rows.dtype), bias)


def through_rank(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    dtype = rows.dtype
    return linear(rows, frozen.to(dtype), bias).add_(linear(linear(rows, a.to(dtype)), b.to(dtype)))
