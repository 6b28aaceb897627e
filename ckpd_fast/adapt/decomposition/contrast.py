"""Adapters on the input directions that new images use and old ones do not."""

from functools import partial

import torch
from torch import Tensor

from ckpd_fast.adapt.decomposition.site import Site, product_dtype
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.svd import leading_eigenpairs
from ckpd_fast.runtime import upload

# An Adam step of 1 / GAIN on one entry of B moves its output by the layer's usual size. That puts B's learning rate
# near that of the other methods, on any backbone.
GAIN = 32.0
_LEAST_DAMPING = 5e-3


def contrast(site: Site, rank: int) -> tuple[Tensor, Tensor]:
    """B = 0, and for A the `rank` directions a with the largest aᵀ C_new a / aᵀ Ĉ a.

    They are the leading generalised eigenvectors of (C_new, Ĉ). With Ĉ = L Lᵀ, they are L⁻ᵀ times the eigenvectors of
    L⁻¹ C_new L⁻ᵀ. Each is scaled so that, on new images, its output is `GAIN` times the size of the layer's.
    """
    assert site.new
    lower = _cholesky(site)
    weight, new = site.weight.to(lower), upload(site.new.covariance[site.name], lower.device).to(lower)
    with torch.autocast(lower.device.type, enabled=False):
        few = leading_eigenpairs(partial(_whitened_product, lower, new), new, rank)
        ratios, vectors = few or _dense_eigenpairs(lower, new, rank)
        a = torch.linalg.solve_triangular(lower.T, vectors, upper=True).T
        usual = (linear(weight, new) * weight).sum(1).mean()
    # aᵀ C_new a is its ratio. A direction that new images hardly use must not be blown up to their size.
    return weight.new_zeros(len(weight), rank), a * (GAIN * (usual / ratios[:, None].clamp(min=1)).sqrt())


def _cholesky(site: Site) -> Tensor:
    """L. Float32 rounds Ĉ about as much as calibration has already, so it serves unless damping is next to none."""
    first = product_dtype(site.weight) if site.damping >= _LEAST_DAMPING else torch.float64
    for dtype in dict.fromkeys([first, torch.float64]):
        # Transposed, it is in LAPACK's order, and is factorised in place.
        damped = site.covariance(dtype).T
        lower, failed = torch.linalg.cholesky_ex(damped, out=(damped, damped.new_empty((), dtype=torch.int32)))
        if not failed:
            return lower
    raise ValueError(f"damping: the covariance of layer {site.name!r} is singular; use a damping above {site.damping}")


def _whitened_product(lower: Tensor, new: Tensor, x: Tensor) -> Tensor:
    """L⁻¹ C_new L⁻ᵀ x."""
    return torch.linalg.solve_triangular(
        lower, new @ torch.linalg.solve_triangular(lower.T, x, upper=True), upper=False
    )


def _dense_eigenpairs(lower: Tensor, new: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    half = torch.linalg.solve_triangular(lower, new, upper=False)
    ratios, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(lower, half.T, upper=False))
    return ratios[-rank:], vectors[:, -rank:]
