"""A matrix S with Sᵀ Ĉ S = I, applied without being formed."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ckpd_fast.adapt.decomposition.site import Site, product_dtype, rows_and_ridge
from ckpd_fast.ops.svd import times_thin

_LEAST_FLOAT32_DAMPING = 5e-3


@dataclass(frozen=True)
class ByCholesky:
    """S = L⁻ᵀ, where Ĉ = L Lᵀ."""

    lower: Tensor

    def times(self, x: Tensor) -> Tensor:
        return solve_triangular(self.lower.T, x, upper=True)

    def transposed_times(self, x: Tensor) -> Tensor:
        return solve_triangular(self.lower, x, upper=False)


@dataclass(frozen=True)
class ByRows:
    """For Ĉ = FᵀF + ρ I with few rows: S = (I − Fᵀ L⁻ᵀ (L + √ρ I)⁻¹ F) / √ρ, where F Fᵀ + ρ I = L Lᵀ."""

    rows: Tensor
    lower: Tensor
    raised: Tensor
    """L + √ρ I."""
    root: Tensor
    """√ρ."""

    def times(self, x: Tensor) -> Tensor:
        return self._apply(x, self.raised, self.lower)

    def transposed_times(self, x: Tensor) -> Tensor:
        return self._apply(x, self.lower, self.raised)

    def _apply(self, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        inner = solve_triangular(second.T, solve_triangular(first, times_thin(self.rows, x), upper=False), upper=True)
        return (x - times_thin(self.rows.T, inner)) / self.root


Whitening = ByCholesky | ByRows


def whitening(site: Site) -> Whitening:
    found = _by_cholesky(site) if (few := rows_and_ridge(site)) is None else _by_rows(*few)
    if found is None:
        raise ValueError(
            f"damping: the covariance of layer {site.name!r} is singular; use a damping above {site.damping}"
        )
    return found


def _by_cholesky(site: Site) -> ByCholesky | None:
    """Float32 rounds Ĉ about as much as calibration has already, so it serves unless damping is next to none."""
    first = product_dtype(site.weight) if site.damping >= _LEAST_FLOAT32_DAMPING else torch.float64
    for dtype in dict.fromkeys([first, torch.float64]):
        # Transposed, it is in LAPACK's order, and is factorised in place.
        damped = site.covariance(dtype).T
        lower, failed = torch.linalg.cholesky_ex(damped, out=(damped, damped.new_empty((), dtype=torch.int32)))
        if not failed:
            return ByCholesky(lower)
    return None


def _by_rows(rows: Tensor, ridge: Tensor) -> ByRows | None:
    identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    lower, failed = torch.linalg.cholesky_ex(rows @ rows.T + ridge * identity)
    return None if failed or ridge == 0 else ByRows(rows, lower, lower + ridge.sqrt() * identity, ridge.sqrt())
