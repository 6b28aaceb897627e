"""One layer, as a method sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ckpd_fast.adapt.calibration.few_rows import as_held, is_rows
from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.layers.adapter import factor_dtype
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.svd import product
from ckpd_fast.runtime import upload


@dataclass(frozen=True)
class Site:
    """One layer, as a method from `register_method` sees it.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> from ckpd_fast.extend import Site
        >>> layer = torch.nn.Linear(16, 24)
        >>> stats = ckpd.calibrate(layer, [torch.randn(64, 16)])
        >>> site = Site("", layer.weight.detach(), stats, damping=0.01, generator=torch.Generator())
        >>> tuple(site.covariance().shape), tuple(site.weighted().shape)
        ((16, 16), (24, 16))
    """

    name: str
    weight: Tensor
    """W, (d_out, d_in). It is the model's own: do not write to it."""
    stats: Statistics
    damping: float
    generator: torch.Generator
    """On the CPU, seeded by `decompose`."""
    new: Statistics | None = None
    """The statistics of the images to be learned, if `decompose` was given them."""

    def covariance(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Ĉ = C + damping · mean(diag C) · I, (d_in, d_in), on the weight's device."""
        damped = upload(self.stats.covariance[self.name], self.weight.device).to(dtype, copy=True)
        damped.diagonal().add_(ridge(damped.diagonal().mean(), self.damping))
        return damped

    def weighted(self, scoring: bool = False) -> Tensor:
        """W Ĉ, (d_out, d_in).

        `scoring` says that only its singular values are wanted. Singular vectors always need it in float64: they feel
        the product's rounding divided by the gap between neighbouring values, which moves BA by up to 1e-2 in ViT-B.
        """
        weight, stats = self.weight, self.stats
        if self.name in stats.cross:
            added = ridge(upload(stats.mean_square[self.name], weight.device), self.damping)
            return torch.addcmul(upload(stats.cross[self.name], weight.device), weight, added)
        if few := rows_and_ridge(self):
            (rows, added), weight = few, weight.double()
            return torch.addmm(weight * added, weight @ rows.T, rows)
        if (dtype := scoring_dtype(weight) if scoring else torch.float64) == torch.float64:
            return product(weight, self.covariance())
        # Its Gram matrix is quickest to form with the long side contiguous. Ĉ is symmetric.
        factors = weight.to(dtype), self.covariance(dtype)
        return linear(*factors[::-1]).T if len(weight) > weight.shape[1] else linear(*factors)


def rows_and_ridge(site: Site) -> tuple[Tensor, Tensor] | None:
    """F and ρ with Ĉ = FᵀF + ρ I, in float64, if calibration kept the layer's few rows."""
    held = as_held(site.stats.covariance)[site.name]
    if not is_rows(held):
        return None
    rows = upload(held, site.weight.device).double()
    return rows, ridge(rows.square().sum() / rows.shape[1], site.damping)


def ridge(mean: Tensor, damping: float) -> Tensor:
    # A layer that saw only zeros has no preferred direction, and falls back to the SVD of W.
    return torch.where(mean > 0, damping * mean, 1.0)


def scoring_dtype(weight: Tensor) -> torch.dtype:
    """The dtype for the spectrum of W Ĉ. A nearly square W has a σ_min below float32's rounding of the product."""
    return product_dtype(weight) if max(weight.shape) >= 2 * min(weight.shape) else torch.float64


def product_dtype(weight: Tensor) -> torch.dtype:
    """Float32 only where it is faster than float64 and has all its digits. A GPU may run it as TF32."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return factor_dtype(weight) if weight.is_cpu and precision in ("none", "ieee") else torch.float64
