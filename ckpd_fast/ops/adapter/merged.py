"""The adapted layer by PyTorch's matmuls, in the cheapest order."""

import torch
from torch import Tensor

from ckpd_fast.ops import tuning
from ckpd_fast.ops.adapter.reference import Start, joined
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.tracing import is_eager


def many_tokens(tokens: int, d_out: int, d_in: int) -> bool:
    """Forming W' + BA costs r·d_out·d_in once; going through the rank costs r·(d_out + d_in) a token."""
    return tokens * (d_out + d_in) > d_out * d_in


def forward(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, start: Start = None) -> Tensor:
    bias = None if bias is None else bias.to(rows.dtype)
    tokens, orders = rows.numel() // rows.shape[-1], ("through the rank", "at once")
    order = orders[bool(many_tokens(tokens, *frozen.shape))]
    if is_eager(rows):
        order = tuning.choose("adapter order", orders, order, rows.device, rows.dtype, (tokens, *frozen.shape, len(a)))
    if order == "at once":
        return at_once(rows, frozen, *joined(b, a, start), bias)
    return through_rank(rows, frozen, b, a, bias, start)


def at_once(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    # In the layout of W, so that the backward pass, which gets it transposed, reads it in order too.
    change = linear(b.to(wide), a.to(wide).T) if frozen.stride(1) == 1 else linear(a.to(wide).T, b.to(wide)).T
    return linear(rows, change.add_(frozen).to(rows.dtype), bias)


def through_rank(
    rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, start: Start = None
) -> Tensor:
    def low_rank(b: Tensor, a: Tensor) -> Tensor:
        return linear(linear(rows, a.to(rows.dtype)), b.to(rows.dtype))

    # With so few tokens, joining the factors would take longer than multiplying by them.
    change = low_rank(b, a) if start is None else low_rank(b, a) - low_rank(*start)
    return linear(rows, frozen.to(rows.dtype), bias).add_(change)
