"""The fused matmul x (W' + BA)ᵀ + bias.

Given starting factors b0 and a0, which have the strides of b and a, BA stands for (B − B₀) A + B₀ (A − A₀).
All operands are strided, so the backward pass runs the same kernels on the transposed layer: dx = dy (W' + BA).
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from ckpd_fast.kernels.tiles import Launch, dot, load, span, strides
from torch import Tensor
from triton.language import tensor

# Each program of the fused kernel repeats x Aᵀ and holds it in registers, which pays only while that is small.
_FUSED_RANK = 256
_FEW_TOKENS = 64
_WIDE_RANK = 64
_WIDE_OUTS = 128
_LAUNCH = 5e8  # multiplications that an A100 does in the 5 µs of a launch
USUAL_MERGE = "64x32"
MERGE_TILES = {USUAL_MERGE: (64, 32, 4), "64x16": (64, 16, 4), "128x32": (128, 32, 8)}
"""A tile's side, the ranks in one step, and warps."""

Start = tuple[Tensor, Tensor] | None


@triton.jit
def merge_kernel(
    out: tensor, frozen: tensor, b: tensor, a: tensor, b0: tensor, a0: tensor, d_out: tensor, d_in: tensor,
    stride_out_row: tensor, stride_out_column: tensor, stride_frozen_row: tensor, stride_frozen_column: tensor,
    stride_b_row: tensor, stride_b_column: tensor, stride_a_row: tensor, stride_a_column: tensor,
    RANK: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of W' + BA, summed in fp32 and rounded once."""
    across = tl.cdiv(d_in, TILE)
    outs, ins = span(tl.program_id(0) // across, TILE), span(tl.program_id(0) % across, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range((RANK + STEP - 1) // STEP):
        ranks = span(step, STEP)
        left = load(b, stride_b_row, stride_b_column, outs, ranks, d_out, RANK)
        right = load(a, stride_a_row, stride_a_column, ranks, ins, RANK, d_in)
        if b0 is not None:
            left0 = load(b0, stride_b_row, stride_b_column, outs, ranks, d_out, RANK)
            total = dot(left0, right - load(a0, stride_a_row, stride_a_column, ranks, ins, RANK, d_in), total)
            left -= left0
        total = dot(left, right, total)
    total += load(frozen, stride_frozen_row, stride_frozen_column, outs, ins, d_out, d_in).to(tl.float32)
    inside = (outs[:, None] < d_out) & (ins[None, :] < d_in)
    tl.store(out + outs[:, None] * stride_out_row + ins[None, :] * stride_out_column, total, inside)


@triton.jit(do_not_specialize=["n_tokens"])
def fused_kernel(
    y: tensor, x: tensor, frozen: tensor, b: tensor, a: tensor, b0: tensor, a0: tensor, bias: tensor,
    n_tokens: tensor, d_out: tensor, rank: tensor,
    stride_x_row: tensor, stride_x_column: tensor, stride_frozen_row: tensor, stride_frozen_column: tensor,
    stride_b_row: tensor, stride_b_column: tensor, stride_a_row: tensor, stride_a_column: tensor,
    D_IN: tl.constexpr, RANKS: tl.constexpr, TOKENS: tl.constexpr, OUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of y. A single pass over x gives x W'ᵀ and x Aᵀ; W' + BA is never formed."""
    # Tiles are numbered along the grid's first axis, since the others end at 65,535.
    across = tl.cdiv(d_out, OUTS)
    outs, tokens = span(tl.program_id(0) % across, OUTS), span(tl.program_id(0) // across, TOKENS)
    ranks = span(0, RANKS)
    dtype = y.dtype.element_ty
    total = tl.zeros((TOKENS, OUTS), tl.float32)
    low, moved = tl.zeros((TOKENS, RANKS), tl.float32), tl.zeros((TOKENS, RANKS), tl.float32)
    for step in range((D_IN + STEP - 1) // STEP):
        ins = span(step, STEP)
        rows = load(x, stride_x_row, stride_x_column, tokens, ins, n_tokens, D_IN)
        weights = load(frozen, stride_frozen_column, stride_frozen_row, ins, outs, D_IN, d_out)
        total = dot(rows, weights.to(dtype), total)
        down = load(a, stride_a_column, stride_a_row, ins, ranks, D_IN, rank)
        low = dot(rows, down.to(dtype), low)
        if a0 is not None:
            moved = dot(rows, (down - load(a0, stride_a_column, stride_a_row, ins, ranks, D_IN, rank)).to(dtype), moved)
    up = load(b, stride_b_column, stride_b_row, ranks, outs, rank, d_out)
    if b0 is not None:
        up0 = load(b0, stride_b_column, stride_b_row, ranks, outs, rank, d_out)
        total = dot(moved.to(dtype), up0.to(dtype), total)
        up -= up0
    total = dot(low.to(dtype), up.to(dtype), total)
    if bias is not None:
        total += tl.load(bias + outs, outs < d_out, other=0.0).to(tl.float32)[None, :]
    inside = (tokens[:, None] < n_tokens) & (outs[None, :] < d_out)
    tl.store(y + tokens[:, None] * d_out + outs[None, :], total.to(dtype), inside)


def can_fuse(rank: int) -> bool:
    """Here and below, starting factors count towards the rank."""
    return rank <= _FUSED_RANK


def fuses(tokens: int, entries: int, rank: int, dtype: torch.dtype) -> bool:
    """Whether the fused kernel has less work, by a count. A tuned table overrules it.

    For each of the `entries` of W', it repeats tokens · rank / _WIDE_OUTS multiplications. Merging takes one more
    launch, and `rank` multiplications in three TF32 products, each as slow as two in half precision.
    """
    if tokens <= _FEW_TOKENS:
        return can_fuse(rank)
    return _has_wide_tiles(rank, dtype) and entries * rank * (tokens / _WIDE_OUTS - 6) <= _LAUNCH


def _has_wide_tiles(rank: int, dtype: torch.dtype) -> bool:
    """Others would not fit the registers."""
    return rank <= _WIDE_RANK and dtype != torch.float32


def merge(
    frozen: Tensor, b: Tensor, a: Tensor, dtype: torch.dtype, start: Start = None, tile: str = USUAL_MERGE
) -> Tensor:
    """W' + BA in `dtype`, laid out as W' is."""
    out = torch.empty_like(frozen, dtype=dtype)
    of_each, (b0, a0) = (out.stride(), frozen.stride(), b.stride(), a.stride()), start or (None, None)
    launch = _merge_launch(out.device, out.shape, b.shape[1], 2 if start else 1, tile, *of_each)
    launch(out=out, frozen=frozen, b=b, a=a, b0=b0, a0=a0)
    return out


@lru_cache(256)
def _merge_launch(
    device: torch.device, shape: torch.Size, rank: int, pairs: int, name: str, *of_each: tuple[int, ...]
) -> Launch:
    (d_out, d_in), (tile, step, warps) = shape, MERGE_TILES[name]
    # Two pairs of factors share a step's registers.
    step = max(16, step // pairs)
    return Launch(
        merge_kernel, (triton.cdiv(d_out, tile) * triton.cdiv(d_in, tile),),
        d_out=d_out, d_in=d_in, **strides("out frozen b a", *of_each),
        RANK=rank, TILE=tile, STEP=step, num_warps=warps, num_stages=2,
    )  # fmt: skip


def fused(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, start: Start = None) -> Tensor:
    """x (W' + BA)ᵀ + bias for x (tokens, d_in), in the dtype of x."""
    y, size = x.new_empty(x.shape[0], b.shape[0]), max(x.itemsize, a.itemsize, frozen.itemsize)
    of_each, (b0, a0) = (x.stride(), frozen.stride(), b.stride(), a.stride()), start or (None, None)
    launch = _fused_launch(x.device, x.dtype, size, x.shape, b.shape, 2 if start else 1, *of_each)
    launch(y=y, x=x, frozen=frozen, b=b, a=a, b0=b0, a0=a0, bias=None if bias is None else bias.contiguous())
    return y


@lru_cache(256)
def _fused_launch(
    device: torch.device, dtype: torch.dtype, itemsize: int, x_shape: torch.Size, b_shape: torch.Size,
    pairs: int, *of_each: tuple[int, ...],
) -> Launch:  # fmt: skip
    (n_tokens, d_in), (d_out, rank) = x_shape, b_shape
    wide = n_tokens > _FEW_TOKENS and _has_wide_tiles(pairs * rank, dtype)
    tokens, outs, warps = (64, _WIDE_OUTS, 8) if wide else (16, 32, 4)
    ranks = max(16, triton.next_power_of_2(rank))
    # A step's tile of A or W' stays within 16 KB, so that three stages fit the shared memory of any Ampere GPU.
    step = min(64, 16384 // (max(pairs * ranks, outs) * itemsize))
    return Launch(
        fused_kernel, (triton.cdiv(d_out, outs) * triton.cdiv(n_tokens, tokens),),
        n_tokens=n_tokens, d_out=d_out, rank=rank, **strides("x frozen b a", *of_each),
        D_IN=d_in, RANKS=ranks, TOKENS=tokens, OUTS=outs, STEP=step, num_warps=warps, num_stages=3,
    )  # fmt: skip
