"""Streaming XᵀX and YᵀX with fp32 sums.

Tensor cores multiply half precision only. So fp32 rows are first cut into three bf16 parts that add up to them exactly,
and the six largest of the nine products of parts are summed. The other three are below fp32's rounding.

Tiles that fill whole waves of multiprocessors each go to one program. The rows of the remaining tiles are split among
programs, whose partial sums are added in a fixed order: there are no atomics, and repeats are bit-identical.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import torch
import triton
import triton.language as tl
from ckpd_fast.kernels.tiles import Launch, architecture, load, processors, span, strides
from torch import Tensor
from triton.language import tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_REDUCED_BLOCK = 32
# Writing a partial tile and reading it back takes about as long as this many rows.
_ROWS_PER_PARTIAL = 256
# A tensor core's accumulator rounds toward zero, so a long sum in it comes out low. It is emptied this often.
_ROWS_PER_FLUSH = 512
_MOST_VALUES_IN_PARTS = 1 << 26  # at a time, which is 400 MB
_MOST_ROWS = 1 << 30  # in one launch, which counts them in 32 bits


@dataclass(frozen=True)
class Tile:
    side: int
    rows: int
    """Of x, in one step."""
    warps: int
    stages: int
    resident: int = 1
    """Programs that a multiprocessor runs at once."""
    bulk: bool = False
    """Whether Hopper's copy engine loads the operands, where they are aligned for it."""


USUAL_TILE = "128x64, 4 stages"
TILES = {
    USUAL_TILE: Tile(128, 64, 8, 4),
    "64x64, 4 stages": Tile(64, 64, 4, 4, resident=3),
    "64x64, 4 stages, bulk": Tile(64, 64, 4, 4, resident=3, bulk=True),
    "128x64, 4 stages, bulk": Tile(128, 64, 8, 4, bulk=True),
    "128x64, 6 stages, bulk": Tile(128, 64, 8, 6, bulk=True),
    "128x128, 3 stages, bulk": Tile(128, 128, 8, 3, bulk=True),
}


@cache
def tiles_for(device: torch.device) -> dict[str, Tile]:
    return {name: tile for name, tile in TILES.items() if not tile.bulk or architecture(device) == 90}


@triton.jit
def _leading_bits(values: tensor) -> tensor:
    """As much of each fp32 value as bf16 holds."""
    return (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["n_rows"])
def parts_kernel(
    parts: tensor, x: tensor, scale: tensor, n_rows: tensor, width: tensor,
    stride_x_row: tensor, stride_x_column: tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of scale · x, as parts (rows, 3, width) with the largest first."""
    across = tl.cdiv(width, COLUMNS)
    rows, columns = span(tl.program_id(0) // across, ROWS), span(tl.program_id(0) % across, COLUMNS)
    rest = load(x, stride_x_row, stride_x_column, rows, columns, n_rows, width).to(tl.float32)
    if scale is not None:
        rest *= tl.load(scale + rows, rows < n_rows, other=0.0)[:, None]
    inside = (rows[:, None] < n_rows) & (columns[None, :] < width)
    for index in tl.static_range(3):
        part = _leading_bits(rest)
        tl.store(parts + (3 * rows[:, None] + index) * width + columns[None, :], part, inside)
        rest -= part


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
    out: tensor, stride_row: tensor, stride_column: tensor, values: tensor, outs: tensor, ins: tensor, d_out: tensor,
    d_in: tensor, mirror: tensor,
) -> None:  # fmt: skip
    """Add a block to `out`, and its transpose too if `mirror`."""
    inside = (outs[:, None] < d_out) & (ins[None, :] < d_in)
    here = out + outs[:, None] * stride_row + ins[None, :] * stride_column
    tl.store(here, tl.load(here, inside) + values, inside)
    if mirror:
        there = out + outs[:, None] * stride_column + ins[None, :] * stride_row
        tl.store(there, tl.load(there, inside) + values, inside)


@triton.jit(do_not_specialize=["n_rows", "whole_tiles", "split_tiles", "rows_per_split", "steps"])
def product_kernel(
    out: tensor, partial: tensor, y: tensor, x: tensor,
    n_rows: tensor, whole_tiles: tensor, split_tiles: tensor, rows_per_split: tensor, steps: tensor,
    d_out: tensor, d_in: tensor,
    stride_out_row: tensor, stride_out_column: tensor, stride_y_row: tensor, stride_y_column: tensor,
    stride_x_row: tensor, stride_x_column: tensor,
    SYMMETRIC: tl.constexpr, PRODUCTS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, BULK: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of yᵀx, over all rows or over one split of them, with a flush after every `steps` steps.

    With BULK, `y` and `x` are descriptors. Their loads give zeros past the last row, and other splits end on a flush.
    """
    tile, begin, end = tl.program_id(0), 0, n_rows
    piece = tile - whole_tiles
    if piece >= 0:
        tile, begin = whole_tiles + piece % split_tiles, piece // split_tiles * rows_per_split
        end = tl.minimum(begin + rows_per_split, n_rows)
    i, j = _position(tile, d_in, SYMMETRIC, TILE)
    outs, ins = span(i, TILE), span(j, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    # Two loops, since a reset inside one makes ptxas serialise the products. Flattened, they share one pipeline.
    tl.assume(steps > 0)
    for first in tl.range(begin, end, steps * ROWS, flatten=True):
        run = tl.zeros((TILE, TILE), tl.float32)
        for step in range(PRODUCTS * steps):
            y_part, x_part = 0, 0
            if PRODUCTS > 1:
                # The digits list the parts, from the right. The largest product comes last, and is rounded least often.
                digit = 4 * (step // steps)
                y_part, x_part = (0x010120 >> digit & 3) * d_out, (0x001102 >> digit & 3) * d_in
            row = first + step % steps * ROWS
            if BULK:
                left, right = y.load([row, y_part + i * TILE]).T, x.load([row, x_part + j * TILE])
            else:
                rows = row + tl.arange(0, ROWS).to(tl.int64)
                # Loaded already transposed: `tl.trans` would keep the loop from using asynchronous copies.
                left = load(y + y_part, stride_y_column, stride_y_row, outs, rows, d_out, end)
                right = load(x + x_part, stride_x_row, stride_x_column, rows, ins, end, d_in)
            run = tl.dot(left, right, run)
        total += run
    if piece < 0:
        _add(out, stride_out_row, stride_out_column, total, outs, ins, d_out, d_in, SYMMETRIC and i != j)
    else:
        within = tl.arange(0, TILE)
        tl.store(partial + (piece * TILE + within[:, None]) * TILE + within[None, :], total)


@triton.jit(do_not_specialize=["splits", "whole_tiles"])
def reduce_kernel(
    out: tensor, partial: tensor, splits: tensor, whole_tiles: tensor, d_out: tensor, d_in: tensor,
    stride_out_row: tensor, stride_out_column: tensor,
    SYMMETRIC: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add one square block of a split tile's partial sums to `out`."""
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    rows, columns = span(tl.program_id(1), BLOCK), span(tl.program_id(2), BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=3):
        total += tl.load(partial + ((split * tiles + tile) * TILE + rows[:, None]) * TILE + columns[None, :])
    i, j = _position(whole_tiles + tile, d_in, SYMMETRIC, TILE)
    outs, ins = i * TILE + rows, j * TILE + columns
    _add(out, stride_out_row, stride_out_column, total, outs, ins, d_out, d_in, SYMMETRIC and i != j)


def accumulate(
    out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None, tile: Tile = TILES[USUAL_TILE]
) -> None:
    """out += Σ scale² yᵀx and sumsq += Σ scale² x², for y (rows, d_out), x (rows, d_in) and scale (images,).

    Without `sumsq`, `y` must be `x`, and only one triangle of tiles is computed.
    """
    n_rows = x.shape[0]
    by_row = None if scale is None else scale.repeat_interleave(n_rows // len(scale))
    if sumsq is not None:
        norms = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32)
        sumsq += (norms if by_row is None else norms * by_row).square().sum()
    if scale is None and x.dtype == y.dtype != torch.float32 and n_rows <= _MOST_ROWS:
        _add_product(out, y, x, sumsq is None, 1, tile)
        return
    at_a_time = max(_MOST_VALUES_IN_PARTS // max(out.shape), 1)
    for first in range(0, n_rows, at_a_time):
        rows = slice(first, first + at_a_time)
        factors = None if by_row is None else by_row[rows]
        right = _in_parts(x[rows], factors)
        _add_product(out, right if sumsq is None else _in_parts(y[rows], factors), right, sumsq is None, 6, tile)


def _add_product(out: Tensor, y: Tensor, x: Tensor, symmetric: bool, products: int, tile: Tile) -> None:
    if tile.bulk and not (_aligned(y, len(out)) and _aligned(x, out.shape[1])):
        tile = TILES[USUAL_TILE]
    plan = _plan(x.device, x.shape[0], out.shape, out.stride(), y.stride(), x.stride(), symmetric, products, tile)
    partial = out.new_empty(plan.partial_floats)
    if tile.bulk:
        x = TensorDescriptor.from_tensor(x, [tile.rows, tile.side])
        y = x if symmetric else TensorDescriptor.from_tensor(y, [tile.rows, tile.side])
    plan.product(out=out, partial=partial, y=y, x=x)
    if plan.reduce:
        plan.reduce(out=out, partial=partial)


def _aligned(rows: Tensor, width: int) -> bool:
    """The copy engine starts every row, and every part of `width` values in it, on a multiple of 16 bytes."""
    starts = rows.data_ptr(), rows.stride(0) * rows.itemsize, width * rows.itemsize
    return rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] and not any(start % 16 for start in starts)


def _in_parts(x: Tensor, scale: Tensor | None) -> Tensor:
    # The interpreter gets bf16 wrong, and fp32 holds the same values.
    dtype = torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16
    parts = x.new_empty(x.shape[0], 3 * x.shape[1], dtype=dtype)
    _parts_launch(x.device, x.shape, x.stride())(parts=parts, x=x, scale=scale)
    return parts


@lru_cache(256)
def _parts_launch(device: torch.device, shape: torch.Size, of_x: tuple[int, ...]) -> Launch:
    (n_rows, width), rows, columns = shape, 32, 128
    return Launch(
        parts_kernel, (triton.cdiv(n_rows, rows) * triton.cdiv(width, columns),),
        n_rows=n_rows, width=width, **strides("x", of_x), ROWS=rows, COLUMNS=columns,
    )  # fmt: skip


@dataclass(frozen=True)
class _Plan:
    product: Launch
    reduce: Launch | None
    partial_floats: int


@lru_cache(256)
def _plan(
    device: torch.device, n_rows: int, shape: torch.Size, of_out: tuple[int, ...], of_y: tuple[int, ...],
    of_x: tuple[int, ...], symmetric: bool, products: int, tile: Tile,
) -> _Plan:  # fmt: skip
    (d_out, d_in), steps = shape, triton.cdiv(min(n_rows, _ROWS_PER_FLUSH), tile.rows)
    across = triton.cdiv(d_in, tile.side)
    tiles = across * (across + 1) // 2 if symmetric else triton.cdiv(d_out, tile.side) * across
    slots = processors(device) * tile.resident
    rows_per_split = _rows_per_split(tiles % slots, n_rows, steps * tile.rows, slots)
    splits = triton.cdiv(n_rows, rows_per_split)
    split_tiles = tiles % slots if splits > 1 else 0
    common = {"whole_tiles": tiles - split_tiles, "d_out": d_out, "d_in": d_in}
    common |= {"SYMMETRIC": symmetric, "TILE": tile.side}
    product = Launch(
        product_kernel, (tiles + split_tiles * (splits - 1),),
        n_rows=n_rows, split_tiles=split_tiles, rows_per_split=rows_per_split, steps=steps, **common,
        **strides("out y x", of_out, of_y, of_x),
        PRODUCTS=products, ROWS=tile.rows, BULK=tile.bulk, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    reduce = Launch(
        reduce_kernel, (split_tiles, tile.side // _REDUCED_BLOCK, tile.side // _REDUCED_BLOCK),
        splits=splits, **common, **strides("out", of_out), BLOCK=_REDUCED_BLOCK,
    )  # fmt: skip
    return _Plan(product, reduce if split_tiles else None, splits * split_tiles * tile.side**2)


def _rows_per_split(tiles: int, n_rows: int, multiple: int, slots: int) -> int:
    """The length of a split that finishes soonest, when `slots` programs run at once."""

    def duration(rows: int) -> int:
        return triton.cdiv(tiles * triton.cdiv(n_rows, rows), slots) * (rows + _ROWS_PER_PARTIAL)

    most = max(1, min(4 * slots // max(tiles, 1), 32))
    return min((triton.cdiv(n_rows, splits * multiple) * multiple for splits in range(1, most + 1)), key=duration)
