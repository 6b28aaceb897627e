"""The table of methods: how each one opens a model for training, and where its factors B and A come from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ckpd_fast.adapt.calibration.needs import NEEDS, Needs
from ckpd_fast.adapt.decomposition.contrast import contrast
from ckpd_fast.adapt.decomposition.site import Site, ridge
from ckpd_fast.adapt.layers.adapter import factor_dtype
from ckpd_fast.ops.svd import lengthened, product
from ckpd_fast.registry import Registry

Factors = Callable[[Site, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Method:
    """One with neither `matrix` nor `factors` has no adapters."""

    matrix: Callable[[Site], Tensor] | None = None
    """M, (d_out, d_in), whose smallest components are split off, in one batch for all layers."""
    factors: Factors | None = None
    """B and A of a given rank, for a method that finds them itself."""
    guarded: bool = False
    """Whether A, and every step of it, is kept from the input directions that old data uses most."""
    needs_new: bool = False
    """Whether it needs the statistics of the new images too."""
    once: bool = False
    """Whether later sessions go on training the first session's adapters."""
    unfreezes: bool = False
    """Whether the backbone's own weights train."""

    @property
    def adapters(self) -> bool:
        return bool(self.matrix or self.factors)


def _activation_scaled(site: Site) -> Tensor:
    """W diag(√mean|X|)."""
    magnitude = site.stats.magnitude[site.name].to(site.weight.device).double()
    return site.weight * (magnitude + ridge(magnitude.mean(), site.damping)).sqrt()


def _lora(site: Site, rank: int) -> tuple[Tensor, Tensor]:
    """B = 0, and A uniform in ±1/√d_in, drawn on the CPU so that every device gets the same."""
    d_out, d_in = site.weight.shape
    a = torch.empty(rank, d_in, dtype=factor_dtype(site.weight), device="cpu")
    a.uniform_(-(d_in**-0.5), d_in**-0.5, generator=site.generator)
    return a.new_zeros(d_out, rank), a


METHODS = Registry(
    "method",
    {
        "ckpd": Method(matrix=Site.weighted),
        "kpd": Method(matrix=Site.weighted, once=True),
        "freeze": Method(),
        "full": Method(unfreezes=True),
        "svd": Method(matrix=lambda site: site.weight),
        "asvd": Method(matrix=_activation_scaled),
        "lora": Method(factors=_lora),
        "guarded": Method(factors=_lora, guarded=True),
        "contrast": Method(factors=contrast, needs_new=True),
    },
)


def register_method(name: str, factors: Factors, *, replace: bool = False) -> None:
    """Let `method = name` start each chosen layer from `factors(site, rank)`: B (d_out, rank) and A (rank, d_in).

    Example:
        >>> import torch
        >>> from ckpd_fast.extend import register_method
        >>> def first_inputs(site, rank):
        ...     d_out, d_in = site.weight.shape
        ...     return torch.zeros(d_out, rank), torch.eye(rank, d_in)
        >>> register_method("first-inputs", first_inputs, replace=True)
    """
    METHODS.add(name, Method(factors=factors), replace)
    NEEDS.add(name, Needs(covariances=True), replace=True)


def decomposing(name: str) -> Method:
    """The method that `decompose` was given."""
    method = METHODS.find("method", name)
    if not method.adapters:
        raise ValueError(f"method: {name!r} has no adapters, so there is nothing to decompose")
    return method


def split(weight: Tensor, u: Tensor, s: Tensor, upper: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """B = U √Σ and A = Σ^(-1/2) Uᵀ W, from float64 components U (d_out, r) and Σ (r,) of M = W Ĉ.

    Uᵀ W Ĉ = Σ Vᵀ, so this A equals √Σ Vᵀ Ĉ⁻¹ with no inverse taken, and BA = U Uᵀ W whatever Σ is. That leaves a
    vanishing σ free to be replaced by any value that keeps both factors finite. With the R of W = Q R as
    `upper`, the components are those of R Ĉ.
    """
    root = torch.where(s[0] > 0, s.clamp_min(1e-8 * s[0]), 1.0).sqrt()
    b = u * root if upper is None else lengthened(weight, upper, u * root)
    a = product((u / root).T, weight if upper is None else upper)
    return b.to(factor_dtype(weight)).contiguous(), a.to(factor_dtype(weight))
