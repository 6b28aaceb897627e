"""Eigenvectors that squaring has disturbed, corrected by the matrix itself without a second eigenproblem.

Rounding G = M Mᵀ turns its smallest eigenvectors V by up to ε λ_max over the gap at their edge. The residual M (Mᵀ V)
was never rounded that way, and the reduction that gave V also solves (G − λ) x = r. So a Newton step takes two thin
products, and shrinks the error by about that same ratio.
"""

import torch
from torch import Tensor

from ckpd_fast.ops.svd.native import Reduction
from ckpd_fast.ops.svd.reference import Left
from ckpd_fast.ops.svd.refining import RESOLVED
from ckpd_fast.ops.svd.squaring import product

_EPS = torch.finfo(torch.float64).eps
_MOST_STEPS = 3
_SLOWEST = 0.1  # of the error that a step may leave


def smallest_left(wide: Tensor, reduction: Reduction, basis: Tensor, tolerance: float) -> Left | None:
    """U and S of a wide matrix's smallest components, from its Gram matrix's; None if the gap is too narrow."""
    values, rank = reduction.values, basis.shape[1]
    rounding, gap = _EPS * float(values[-1]), float(values[rank] - values[rank - 1])
    if not (rounding < _SLOWEST * gap and values[rank] > RESOLVED * values[-1]):
        return None
    long = product(wide.T, basis)
    # Where only the least values are in doubt, the subspace is right as it is.
    for _ in range(_MOST_STEPS if rounding > tolerance * gap else 0):
        step = _outside(basis, reduction.solve(_outside(basis, product(wide, long))))
        size = float(torch.linalg.vector_norm(step, dim=0).max())
        basis = torch.linalg.qr(basis - step).Q
        long = product(wide.T, basis)
        if size * max(size, rounding / gap) < tolerance:
            break
    else:
        if rounding > tolerance * gap:
            return None
    _, s, right = torch.linalg.svd(torch.linalg.qr(long, "r").R)
    # What lies below the matrix's own rounding would only shrink B to nothing.
    return basis @ right.T, s.clamp_min(_EPS * float(values[-1].sqrt()))


def _outside(basis: Tensor, columns: Tensor) -> Tensor:
    return columns - product(basis, product(basis.T, columns))
