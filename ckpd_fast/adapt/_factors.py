"""The matrix that each method decomposes, and the factors B and A that follow from it."""

import torch
from torch import Tensor

from ckpd_fast.adapt._statistics import Statistics
from ckpd_fast.ops._gemm import linear


def factor_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def weighted(method: str, name: str, weight: Tensor, stats: Statistics, damping: float, scoring: bool) -> Tensor:
    """M, (d_out, d_in): W Ĉ for `"ckpd"`, W for `"svd"`, and W diag(√mean|X|) for `"asvd"`.

    `scoring` says that only its singular values are wanted. Singular vectors always need W Ĉ in float64: they feel
    the product's rounding divided by the gap between neighbouring values, which moves BA by up to 1e-2 in ViT-B.
    """
    if method == "svd":
        return weight
    if method == "asvd":
        magnitude = stats.magnitude[name].to(weight.device).double()
        return weight * (magnitude + _ridge(magnitude.mean(), damping)).sqrt()
    if name in stats.cross:
        ridge = _ridge(stats.mean_square[name].to(weight.device), damping)
        return torch.addcmul(stats.cross[name].to(weight.device), weight, ridge)
    dtype = _scoring_dtype(weight) if scoring else torch.float64
    damped = stats.covariance[name].to(weight.device, dtype, copy=True)
    damped.diagonal().add_(_ridge(damped.diagonal().mean(), damping))
    return linear(weight.to(dtype), damped.T)


def _ridge(mean: Tensor, damping: float) -> Tensor:
    # A layer that saw only zeros has no preferred direction, and falls back to the SVD of W.
    return torch.where(mean > 0, damping * mean, 1.0)


def _scoring_dtype(weight: Tensor) -> torch.dtype:
    """Float32 for the spectrum of W Ĉ only where that is both faster and enough.

    A nearly square W has a σ_min below float32's rounding of the product, and a GPU may run float32 as TF32.
    """
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    full_precision = weight.device.type == "cpu" and precision in ("none", "ieee")
    return factor_dtype(weight) if full_precision and weight.shape[0] >= 2 * weight.shape[1] else torch.float64


def split(weight: Tensor, u: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """B = U √Σ and A = Σ^(-1/2) Uᵀ W, from float64 components U (d_out, r) and Σ (r,) of M = W Ĉ.

    Uᵀ W Ĉ = Σ Vᵀ, so this A equals √Σ Vᵀ Ĉ⁻¹ with no inverse taken, and BA = U Uᵀ W whatever Σ is. That leaves a
    vanishing σ free to be replaced by any value that keeps both factors finite.
    """
    root = torch.where(s[0] > 0, s.clamp_min(1e-8 * s[0]), 1.0).sqrt()
    b, a = u * root, (u / root).T @ weight.double()
    return b.to(factor_dtype(weight)).contiguous(), a.to(factor_dtype(weight))


def lora(weight: Tensor, rank: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """LoRA's start: B = 0, and A uniform in ±1/√d_in, drawn on the CPU so that every device gets the same."""
    d_out, d_in = weight.shape
    a = torch.empty(rank, d_in, dtype=factor_dtype(weight), device="cpu")
    a.uniform_(-(d_in**-0.5), d_in**-0.5, generator=generator)
    return a.new_zeros(d_out, rank), a
