"""Eigenvalues of a batch of symmetric float64 matrices: Householder reflections to a tridiagonal, then bisection.

The reduction is serial in a matrix's rows, so a library spends its time on launches. Here one program takes a whole
matrix, and a batch takes as long as one of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

_ENTRIES_PER_WARP = 1024  # in a tile
_VALUES_PER_PROGRAM = 64
# One for each bit of a float64, and a few for the width of the first interval.
_HALVINGS = 60


@triton.jit
def tridiagonal_kernel(
    matrices: tensor, bands: tensor, scratch: tensor, side: tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each pass applies the last reflection, A −= v wᵀ + w vᵀ, and multiplies by the next one, u, as it goes."""
    index = tl.program_id(0).to(tl.int64)
    matrix, band = matrices + index * side * side, bands + index * 2 * side
    v_at = scratch + index * 3 * side
    w_at, product_at = v_at + side, v_at + 2 * side
    columns = tl.arange(0, COLUMNS)
    v, w = tl.zeros((COLUMNS,), tl.float64), tl.zeros((COLUMNS,), tl.float64)
    step = 0
    while step < side:
        ahead = (columns > step) & (columns < side)
        v_here, w_here = tl.load(v_at + step), tl.load(w_at + step)
        row = tl.where(ahead, tl.load(matrix + step * side + columns, ahead, 0.0) - v_here * w - w_here * v, 0.0)
        square, first = tl.sum(row * row), tl.sum(tl.where(columns == step + 1, row, 0.0))
        tl.store(band + step, tl.load(matrix + step * side + step) - 2 * v_here * w_here)
        tl.store(band + side + step, square)
        norm = tl.sqrt(square)
        u = tl.where(columns == step + 1, first + tl.where(first < 0, -norm, norm), row)
        u = u / tl.sqrt(tl.where(square > 0, square + tl.abs(first) * norm, 1.0))
        start = (step + 1) // ROWS * ROWS
        while start < side:
            rows = start + tl.arange(0, ROWS)
            below = (rows > step) & (rows < side)
            # Whole sectors are loaded. Columns that are finished take part, and u is zero in them.
            live = (columns >= step // 16 * 16) & (columns < side)
            places, inside = matrix + rows[:, None] * side + columns[None, :], below[:, None] & live[None, :]
            tile = tl.load(places, inside, 0.0)
            tile -= tl.load(v_at + rows, below, 0.0)[:, None] * w[None, :]
            tile -= tl.load(w_at + rows, below, 0.0)[:, None] * v[None, :]
            tl.store(places, tile, inside)
            tl.store(product_at + rows, tl.sum(tile * u[None, :], 1), below)
            start += ROWS
        tl.debug_barrier()
        product = tl.load(product_at + columns, ahead, 0.0)
        v, w = u, product - 0.5 * tl.sum(product * u) * u
        tl.store(v_at + columns, v, columns < side)
        tl.store(w_at + columns, w, columns < side)
        tl.debug_barrier()
        step += 1


@triton.jit
def bisection_kernel(bands: tensor, values: tensor, side: tensor, HALVINGS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """T − x I has as many negative pivots as T has eigenvalues below x. All of them lie in [−1, 1]."""
    index = tl.program_id(0).to(tl.int64)
    band, places = bands + index * 2 * side, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    middle, reach = tl.zeros((BLOCK,), tl.float64), tl.full((BLOCK,), 1, tl.float64)
    for _ in range(HALVINGS):
        below, carried = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float64)
        step = 0
        while step < side:
            pivot = tl.load(band + step) - middle - carried
            pivot = tl.where(tl.abs(pivot) < 1e-30, -1e-30, pivot)
            below += (pivot < 0).to(tl.int32)
            carried = tl.load(band + side + step) / pivot
            step += 1
        reach *= 0.5
        middle += tl.where(below > places, -reach, reach)
    tl.store(values + index * side + places, middle, places < side)


def eigenvalues(matrices: Tensor, warps: int = 8) -> Tensor:
    """(batch, n) ascending, of whole symmetric (batch, n, n) float64 matrices. It does not wait for the device."""
    batch, side, _ = matrices.shape
    norms = torch.linalg.matrix_norm(matrices)[:, None]
    scaled = (matrices / torch.where(norms > 0, norms, 1.0)[:, None]).contiguous()
    bands, values = matrices.new_empty(batch, 2, side), matrices.new_empty(batch, side)
    # In a tile smaller than the program, several threads would update each entry.
    columns = max(128, triton.next_power_of_2(side))
    tridiagonal_kernel[(batch,)](
        matrices=scaled,
        bands=bands,
        scratch=matrices.new_zeros(batch, 3, side),
        side=side,
        ROWS=_ENTRIES_PER_WARP * warps // columns,
        COLUMNS=columns,
        num_warps=warps,
    )
    bisection_kernel[(batch, triton.cdiv(side, _VALUES_PER_PROGRAM))](
        bands=bands, values=values, side=side, HALVINGS=_HALVINGS, BLOCK=_VALUES_PER_PROGRAM, num_warps=2
    )
    return values * norms
