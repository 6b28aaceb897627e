"""Float64 Gram matrices on the short side."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SLAB = 384
_TILE = 96


def is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def as_wide(matrix: Tensor) -> Tensor:
    """A view of `matrix` or its transpose, whichever has no more rows than columns."""
    return matrix.T if is_tall(matrix) else matrix


def times_thin(matrix: Tensor, thin: Tensor) -> Tensor:
    """matrix @ thin, in the dtype of `thin`. Written that way, MKL takes up to ten times as long for some layouts."""
    return (thin.T @ matrix.to(thin.dtype).T).T


def lower_grams(matrices: Sequence[Tensor]) -> Tensor:
    """M Mᵀ of each matrix made wide, as (batch, n, n) float64. On a CPU only the lower triangles are meaningful.

    Squaring doubles the exponent of the condition number, which float32 cannot hold.
    """
    side = min(matrices[0].shape)
    grams = matrices[0].new_zeros(len(matrices), side, side, dtype=torch.float64)
    for gram, matrix in zip(grams, matrices, strict=True):
        wide = as_wide(matrix)
        if matrix.device.type != "cpu":
            wide = wide.double()
            torch.mm(wide, wide.T, out=gram)
            continue
        for slab in wide.split(_SLAB, dim=1):
            slab = slab.double()
            for start in range(0, side, _TILE):
                stop = start + _TILE
                gram[start:, start:stop].addmm_(slab[start:], slab[start:stop].T)
    return grams
