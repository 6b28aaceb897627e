"""The fused matmul x (W' + BA)ᵀ + bias.

All operands are strided, so the backward pass runs the same kernels on the transposed layer: dx = dy (W' + BA).
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from ckpd_fast.kernels.tiles import dot, load, span
from torch import Tensor
from triton.language import tensor

# Each program of the fused kernel repeats x Aᵀ and holds it in registers, which pays only while that is small.
_FUSED_RANK = 256
_FEW_TOKENS = 64
_WIDE_RANK = 64
_WIDE_OUTS = 128
_LAUNCH = 5e8  # multiplications that an A100 does in the 5 µs of a launch


@triton.jit
def merge_kernel(
    out: tensor, frozen: tensor, b: tensor, a: tensor, d_out: tensor, d_in: tensor,
    out_0: tensor, out_1: tensor, frozen_0: tensor, frozen_1: tensor, b_0: tensor, b_1: tensor, a_0: tensor,
    a_1: tensor,
    RANK: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of W' + BA, summed in fp32 and rounded once."""
    across = tl.cdiv(d_in, TILE)
    outs, ins = span(tl.program_id(0) // across, TILE), span(tl.program_id(0) % across, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range((RANK + STEP - 1) // STEP):
        ranks = span(step, STEP)
        total = dot(load(b, b_0, b_1, outs, ranks, d_out, RANK), load(a, a_0, a_1, ranks, ins, RANK, d_in), total)
    total += load(frozen, frozen_0, frozen_1, outs, ins, d_out, d_in).to(tl.float32)
    inside = (outs[:, None] < d_out) & (ins[None, :] < d_in)
    tl.store(out + outs[:, None] * out_0 + ins[None, :] * out_1, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["n_tokens"])
def fused_kernel(
    y: tensor, x: tensor, frozen: tensor, b: tensor, a: tensor, bias: tensor, n_tokens: tensor, d_out: tensor,
    rank: tensor,
    x_0: tensor, x_1: tensor, frozen_0: tensor, frozen_1: tensor, b_0: tensor, b_1: tensor, a_0: tensor, a_1: tensor,
    bias_0: tensor,
    D_IN: tl.constexpr, RANKS: tl.constexpr, TOKENS: tl.constexpr, OUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of y. A single pass over x gives x W'ᵀ and x Aᵀ; W' + BA is never formed."""
    outs, tokens, ranks = span(tl.program_id(0), OUTS), span(tl.program_id(1), TOKENS), span(0, RANKS)
    dtype = y.dtype.element_ty
    total = tl.zeros((TOKENS, OUTS), tl.float32)
    low = tl.zeros((TOKENS, RANKS), tl.float32)
    for step in range((D_IN + STEP - 1) // STEP):
        ins = span(step, STEP)
        rows = load(x, x_0, x_1, tokens, ins, n_tokens, D_IN)
        total = dot(rows, load(frozen, frozen_1, frozen_0, ins, outs, D_IN, d_out).to(dtype), total)
        low = dot(rows, load(a, a_1, a_0, ins, ranks, D_IN, rank).to(dtype), low)
    total = dot(low.to(dtype), load(b, b_1, b_0, ranks, outs, rank, d_out).to(dtype), total)
    if bias is not None:
        total += tl.load(bias + outs * bias_0, outs < d_out, other=0.0).to(tl.float32)[None, :]
    inside = (tokens[:, None] < n_tokens) & (outs[None, :] < d_out)
    tl.store(y + tokens[:, None] * d_out + outs[None, :], total.to(dtype), inside)


def linear(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    """x (W' + BA)ᵀ + bias for x (tokens, d_in), in the dtype of x."""
    return (fused if fuses(len(x), frozen.numel(), len(a), x.dtype) else merged)(x, frozen, b, a, bias)


def fuses(tokens: int, entries: int, rank: int, dtype: torch.dtype) -> bool:
    """Whether the fused kernel has less work, by a count. `bench/test_adapter.py` times both sides of this boundary.

    For each of the `entries` of W', it repeats tokens · rank / _WIDE_OUTS multiplications. Merging takes one more
    launch, and `rank` multiplications in three TF32 products, each as slow as two in half precision.
    """
    if tokens <= _FEW_TOKENS:
        return rank <= _FUSED_RANK
    return _has_wide_tiles(rank, dtype) and entries * rank * (tokens / _WIDE_OUTS - 6) <= _LAUNCH


def _has_wide_tiles(rank: int, dtype: torch.dtype) -> bool:
    """Others would not fit the registers."""
    return rank <= _WIDE_RANK and dtype != torch.float32


def merged(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    """What remains after the merge is a plain GEMM, and cuBLAS has that tuned for every GPU."""
    return F.linear(x, _merge(frozen, b, a, x.dtype), None if bias is None else bias.to(x.dtype))


def _merge(frozen: Tensor, b: Tensor, a: Tensor, dtype: torch.dtype) -> Tensor:
    d_out, d_in = frozen.shape
    out, tile = torch.empty_like(frozen, dtype=dtype), 64
    merge_kernel[(triton.cdiv(d_out, tile) * triton.cdiv(d_in, tile),)](
        out, frozen, b, a, d_out, d_in, *out.stride(), *frozen.stride(), *b.stride(), *a.stride(),
        RANK=len(a), TILE=tile, STEP=32, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


def fused(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    (d_out, d_in), rank = frozen.shape, len(a)
    wide = len(x) > _FEW_TOKENS and _has_wide_tiles(rank, x.dtype)
    y, (tokens, outs, warps) = x.new_empty(len(x), d_out), (64, _WIDE_OUTS, 8) if wide else (16, 32, 4)
    ranks = max(16, triton.next_power_of_2(rank))
    # A step's tile of A or W' stays within 16 KB, so that three stages fit the shared memory of any Ampere GPU.
    step = min(64, 16384 // (max(ranks, outs) * max(x.element_size(), a.element_size(), frozen.element_size())))
    fused_kernel[triton.cdiv(d_out, outs), triton.cdiv(len(x), tokens)](
        y, x, frozen, b, a, bias, len(x), d_out, rank,
        *x.stride(), *frozen.stride(), *b.stride(), *a.stride(), 0 if bias is None else bias.stride(0),
        D_IN=d_in, RANKS=ranks, TOKENS=tokens, OUTS=outs, STEP=step, num_warps=warps, num_stages=3,
    )  # fmt: skip
    return y
