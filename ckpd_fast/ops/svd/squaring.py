"""Float64 products, and Gram matrices on the short side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckpd_fast.ops import tuning
from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.svd import native

_SLAB = 384
_TILE = 96
_ROUTES = libraries.NATIVE, "pytorch"


def is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def as_wide(matrix: Tensor) -> Tensor:
    """A view of `matrix` or its transpose, whichever has no more rows than columns."""
    return matrix.T if is_tall(matrix) else matrix


def times_thin(matrix: Tensor, thin: Tensor) -> Tensor:
    """matrix @ thin, in the dtype of `thin`. Written that way, MKL takes up to ten times as long for some layouts."""
    return (thin.T @ matrix.to(thin.dtype).T).T


def _natively(left: Tensor, right: Tensor) -> bool:
    """Our kernel's portable build would lose to a library that is written for the processor."""
    if not left.is_cpu or libraries.refusal(left.new_empty(0, dtype=torch.float32)):
        return False
    usual, sizes = _ROUTES[not libraries.library(left.device).isa], (*left.shape, right.shape[1])
    return tuning.choose("float64 product", _ROUTES, usual, left.device, torch.float64, sizes) == libraries.NATIVE


def _readable(matrix: Tensor) -> Tensor:
    return matrix if matrix.dtype == torch.float64 else matrix.float()


def product(left: Tensor, right: Tensor, upper_left: bool = False) -> Tensor:
    """left @ right in float64. `upper_left` says that `left` is zero below its diagonal."""
    if not _natively(left, right):
        return times_thin(left, right.double()) if right.shape[1] < len(left) else left.double() @ right.double()
    out = left.new_zeros(len(left), right.shape[1], dtype=torch.float64)
    native.add_product(out, _readable(left), _readable(right), False, upper_left)
    return out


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
        if _natively(wide, wide.T):
            wide = _readable(wide)
            native.add_product(gram, wide, wide.T, True, False)
            continue
        for slab in wide.split(_SLAB, dim=1):
            slab = slab.double()
            for start in range(0, side, _TILE):
                stop = start + _TILE
                gram[start:, start:stop].addmm_(slab[start:], slab[start:stop].T)
    return grams
