"""A tall W as Q R, so that the components of W Ĉ can be found on the square R Ĉ.

The large condition number of W Ĉ is Ĉ's. So W alone can be squared, unless its columns are nearly dependent.
"""

import torch
from torch import Tensor

from ckpd_fast.ops.covariance import accumulate_covariance
from ckpd_fast.ops.svd.squaring import lower_grams, product

# Rounding WᵀW moves each σ by a share of itself: the dtype's ε over the least eigenvalue of the columns' correlations.
_LEAST_EIGENVALUE = {torch.float32: 1e-4, torch.float64: 1e-8}


def shortened(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The upper triangular R (d_in, d_in) with RᵀR = WᵀW. None where that would lose digits, or save no time."""
    d_out, d_in = weight.shape
    if not weight.is_cpu or 2 * d_out < 3 * d_in:
        return None
    if dtype == torch.float64:
        gram = lower_grams([weight])[0]
    else:
        accumulate_covariance(gram := weight.new_zeros(d_in, d_in, dtype=dtype), weight.float())
    norms = gram.diagonal().sqrt()
    # Transposed, it is in LAPACK's order, and is factorised in place.
    upper, failed = torch.linalg.cholesky_ex(gram.T, upper=True, out=(gram.T, gram.new_empty((), dtype=torch.int32)))
    return upper if not failed and _least_eigenvalue(upper, norms) > _LEAST_EIGENVALUE[dtype] else None


def lengthened(weight: Tensor, upper: Tensor, columns: Tensor) -> Tensor:
    """Q times `columns` (d_in, r), where W = Q R."""
    return product(weight, torch.linalg.solve_triangular(upper, columns, upper=True))


def _least_eigenvalue(upper: Tensor, norms: Tensor) -> Tensor:
    """Of RᵀR scaled to a unit diagonal, within a small factor, by inverse iteration."""
    probes = torch.randn(len(upper), 4, dtype=upper.dtype, device="cpu", generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        half = torch.linalg.solve_triangular(upper.T, probes / probes.norm(dim=0) * norms[:, None], upper=False)
        probes = torch.linalg.solve_triangular(upper, half, upper=True) * norms[:, None]
    return 1 / probes.norm(dim=0).max()
