"""Adapters on the input directions that new images use and old ones do not."""

import torch
from torch import Tensor

from ckpd_fast.adapt.decomposition.site import Site

# An Adam step of 1 / GAIN on one entry of B moves its output by the layer's usual size. That puts B's learning rate
# near that of the other methods, on any backbone.
GAIN = 32.0


def contrast(site: Site, rank: int) -> tuple[Tensor, Tensor]:
    """B = 0, and for A the `rank` directions a with the largest aᵀ C_new a / aᵀ Ĉ a.

    They are the leading generalised eigenvectors of (C_new, Ĉ). With Ĉ = L Lᵀ, they are L⁻ᵀ times the eigenvectors of
    L⁻¹ C_new L⁻ᵀ. Each is scaled so that, on new images, its output is `GAIN` times the size of the layer's.
    """
    assert site.new
    weight = site.weight.double()
    new = site.new.covariance[site.name].to(weight)
    lower, failed = torch.linalg.cholesky_ex(site.covariance())
    if failed:
        raise ValueError(
            f"damping: the covariance of layer {site.name!r} is singular; use a damping above {site.damping}"
        )
    half = torch.linalg.solve_triangular(lower, new, upper=False)
    ratios, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(lower, half.T, upper=False))
    a = torch.linalg.solve_triangular(lower.T, vectors[:, -rank:], upper=True).T
    # aᵀ C_new a is its ratio. A direction that new images hardly use must not be blown up to their size.
    usual = ((weight @ new) * weight).sum(1).mean()
    return weight.new_zeros(len(weight), rank), a * (GAIN * (usual / ratios[-rank:, None].clamp(min=1)).sqrt())
