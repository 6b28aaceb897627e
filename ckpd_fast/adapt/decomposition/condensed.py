"""A smaller matrix with the singular values of W Ĉ."""

import torch
from torch import Tensor

from ckpd_fast.adapt.decomposition.site import Site, scoring_dtype
from ckpd_fast.ops.covariance import accumulate_covariance
from ckpd_fast.ops.gemm import linear

# Rounding WᵀW moves each σ by a share of itself: float32's 6e-8 over the least eigenvalue of the columns' correlations.
_LEAST_EIGENVALUE = 1e-4


def condensed(site: Site) -> Tensor:
    """R Ĉ, (d_in, d_in), where RᵀR = WᵀW, for a tall W whose columns are far from dependent. Otherwise W Ĉ itself.

    The large condition number of W Ĉ is Ĉ's. So W alone can be squared in float32, and only R Ĉ needs float64.
    """
    weight = site.weight
    d_out, d_in = weight.shape
    if d_out > d_in and scoring_dtype(weight) == torch.float32:
        gram = weight.new_zeros(d_in, d_in, dtype=torch.float32)
        accumulate_covariance(gram, weight.float())
        lower, failed = torch.linalg.cholesky_ex(gram.mT)
        if not failed and _least_eigenvalue(lower, gram.diagonal().sqrt()) > _LEAST_EIGENVALUE:
            return linear(site.covariance(torch.float32), lower.T)
    return site.weighted(scoring=True)


def _least_eigenvalue(lower: Tensor, norms: Tensor) -> Tensor:
    """Of L Lᵀ scaled to a unit diagonal, within a small factor, by inverse iteration."""
    probes = torch.randn(len(lower), 4, dtype=lower.dtype, device="cpu", generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        half = torch.linalg.solve_triangular(lower, probes / probes.norm(dim=0) * norms[:, None], upper=False)
        probes = torch.linalg.solve_triangular(lower.T, half, upper=True) * norms[:, None]
    return 1 / probes.norm(dim=0).max()
