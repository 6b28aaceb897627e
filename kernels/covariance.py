"""Streaming XᵀX and YᵀX with fp32 sums.

The output has few tiles and the rows are many, so the rows are split among programs. Partial tiles go to a workspace
and are added in a fixed order: there are no atomics, and repeats are bit-identical.
"""

import torch
import triton
import triton.language as tl
from ckpd_fast.kernels.tiles import dot, load, processors, span
from torch import Tensor
from triton.language import tensor

_TILE = 128
_MIN_ROWS_A_SPLIT = 256
# A tensor core's accumulator rounds toward zero, so a long sum in it comes out low. It is emptied this often.
_ROWS_A_RUN = 256


@triton.jit
def _position(tile: tensor, d_in: tensor, SYMMETRIC: tl.constexpr, TILE: tl.constexpr) -> tuple[tensor, tensor]:
    """The row and column of a tile; with SYMMETRIC, tiles are numbered along the rows of the lower triangle."""
    if SYMMETRIC:
        i = ((tl.sqrt(8.0 * tile + 1.0) - 1.0) * 0.5).to(tl.int32)
        # The square root is approximate, so the row may be off by one.
        i -= (i * (i + 1) // 2 > tile).to(tl.int32)
        i += ((i + 1) * (i + 2) // 2 <= tile).to(tl.int32)
        j = tile - i * (i + 1) // 2
    else:
        i = tile // tl.cdiv(d_in, TILE)
        j = tile % tl.cdiv(d_in, TILE)
    return i, j


@triton.jit
def _add(
    out: tensor, out_0: tensor, out_1: tensor, values: tensor, outs: tensor, ins: tensor, d_out: tensor, d_in: tensor,
    mirror: tensor,
) -> None:  # fmt: skip
    """Add a block to `out`, and its transpose too if `mirror`."""
    inside = (outs[:, None] < d_out) & (ins[None, :] < d_in)
    here = out + outs[:, None] * out_0 + ins[None, :] * out_1
    tl.store(here, tl.load(here, inside) + values, inside)
    if mirror:
        there = out + outs[:, None] * out_1 + ins[None, :] * out_0
        tl.store(there, tl.load(there, inside) + values, inside)


@triton.jit
def _factors(scale: tensor, rows: tensor, n_rows: tensor, rows_an_image: tensor) -> tensor:
    """In fp32: a scaled value that was rounded to half precision again would lose bits, or overflow."""
    return tl.load(scale + rows.to(tl.int32) // rows_an_image, rows < n_rows, other=0.0)


@triton.jit(do_not_specialize=["n_rows", "rows_an_image", "steps", "tiles"])
def product_kernel(
    out: tensor, partial: tensor, squares: tensor, y: tensor, x: tensor, scale: tensor,
    n_rows: tensor, rows_an_image: tensor, steps: tensor, tiles: tensor, d_out: tensor, d_in: tensor,
    out_0: tensor, out_1: tensor, y_0: tensor, y_1: tensor, x_0: tensor, x_1: tensor,
    SYMMETRIC: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, RUN_STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of yᵀx over one split of the rows. Programs past the last tile sum the squares of a strip of x."""
    tile, split = tl.program_id(0), tl.program_id(1)
    first = split.to(tl.int64) * steps * ROWS + tl.arange(0, ROWS)
    if tile < tiles:
        i, j = _position(tile, d_in, SYMMETRIC, TILE)
        outs, ins = span(i, TILE), span(j, TILE)
        total = tl.zeros((TILE, TILE), tl.float32)
        run = tl.zeros((TILE, TILE), tl.float32)
        for step in range(steps):
            rows = first + step * ROWS
            # Loaded already transposed: `tl.trans` would keep the loop from using asynchronous copies.
            left, right = load(y, y_1, y_0, outs, rows, d_out, n_rows), load(x, x_0, x_1, rows, ins, n_rows, d_in)
            if scale is not None:
                factors = _factors(scale, rows, n_rows, rows_an_image)
                left, right = left.to(tl.float32) * factors[None, :], right.to(tl.float32) * factors[:, None]
            if left.dtype == right.dtype and left.dtype != tl.float32:
                run = dot(left, right, run)
                if (step + 1) % RUN_STEPS == 0:
                    total += run
                    run = tl.zeros((TILE, TILE), tl.float32)
            else:
                total = dot(left, right, total)  # three TF32 products start from zero, and are added apart
        total += run
        if partial is None:
            _add(out, out_0, out_1, total, outs, ins, d_out, d_in, SYMMETRIC and i != j)
        else:
            within = tl.arange(0, TILE)
            tl.store(partial + ((split * tiles + tile) * TILE + within[:, None]) * TILE + within[None, :], total)
    elif squares is not None:
        strip = span(tile - tiles, TILE)
        sums = tl.zeros((ROWS, TILE), tl.float32)
        for step in range(steps):
            rows = first + step * ROWS
            values = load(x, x_0, x_1, rows, strip, n_rows, d_in).to(tl.float32)
            if scale is not None:
                values *= _factors(scale, rows, n_rows, rows_an_image)[:, None]
            sums += values * values
        tl.store(squares + (tile - tiles) * tl.num_programs(1) + split, tl.sum(sums))


@triton.jit(do_not_specialize=["splits"])
def reduce_kernel(
    out: tensor, partial: tensor, splits: tensor, d_out: tensor, d_in: tensor, out_0: tensor, out_1: tensor,
    SYMMETRIC: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Add ROWS rows of one tile's partial sums to `out`."""
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    rows, columns = span(tl.program_id(1), ROWS), tl.arange(0, TILE)
    total = tl.zeros((ROWS, TILE), tl.float32)
    for split in range(splits):
        total += tl.load(partial + ((split * tiles + tile) * TILE + rows[:, None]) * TILE + columns[None, :])
    i, j = _position(tile, d_in, SYMMETRIC, TILE)
    _add(out, out_0, out_1, total, i * TILE + rows, span(j, TILE), d_out, d_in, SYMMETRIC and i != j)


def accumulate(out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    """out += Σ scale² yᵀx and sumsq += Σ scale² x², for y (rows, d_out), x (rows, d_in) and scale (images,).

    Without `sumsq`, `y` must be `x`, and only one triangle of tiles is computed.
    """
    (n_rows, d_out), d_in = y.shape, x.shape[1]
    symmetric = sumsq is None
    strips = triton.cdiv(d_in, _TILE)
    tiles = strips * (strips + 1) // 2 if symmetric else triton.cdiv(d_out, _TILE) * strips
    half = scale is None and x.dtype == y.dtype != torch.float32
    rows = 32 if half else 16
    # A program needs a processor's registers alone.
    splits = _splits(tiles, n_rows, processors(x.device))
    partial = out.new_empty(splits, tiles, _TILE, _TILE) if splits > 1 else None
    squares = None if symmetric else out.new_empty(strips, splits)
    product_kernel[tiles if symmetric else tiles + strips, splits](
        out, partial, squares, y, x, None if scale is None else scale.contiguous(),
        n_rows, 1 if scale is None else n_rows // len(scale), triton.cdiv(n_rows, splits * rows), tiles, d_out, d_in,
        *out.stride(), *y.stride(), *x.stride(),
        SYMMETRIC=symmetric, TILE=_TILE, ROWS=rows, RUN_STEPS=_ROWS_A_RUN // rows,
        num_warps=8, num_stages=4 if half else 3,
    )  # fmt: skip
    if partial is not None:
        reduce_kernel[tiles, _TILE // 32](
            out, partial, splits, d_out, d_in, *out.stride(), SYMMETRIC=symmetric, TILE=_TILE, ROWS=32
        )
    if sumsq is not None and squares is not None:
        sumsq += squares.sum()


def _splits(tiles: int, n_rows: int, slots: int) -> int:
    """The count of row splits that finishes soonest, when `slots` programs run at once."""
    most = max(1, min(n_rows // _MIN_ROWS_A_SPLIT, 4 * slots // tiles, 16))
    # Writing a partial tile and reading it back is counted as one more minimal split of rows.
    return min(range(1, most + 1), key=lambda n: -(-tiles * n // slots) * (n_rows / n + _MIN_ROWS_A_SPLIT))
