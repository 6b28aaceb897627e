"""The input directions that old data uses most, from which a guarded adapter's A is kept."""

from dataclasses import replace

import torch
from torch import Tensor

from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.decomposition.sites import Sites
from ckpd_fast.ops.svd import times_thin
from ckpd_fast.runtime import upload

# In bfloat16, that many take half the memory of an A of rank 16.
_DIRECTIONS = 16
_DAMPING = 0.1
# A random A lets B's steps in along directions that serve no class, so it starts this much smaller than LoRA's.
_START = 0.3


def guarded(plan: Plan, sites: Sites) -> Plan:
    """The plan with a guard G for each layer, and with A (I − G Gᵀ) for its start."""
    factors, guards = {}, {name: _guard(sites[name]) for name in plan.selected}
    for name, (b, a) in plan.factors.items():
        guard = guards[name].double()
        factors[name] = b, (_START * (a - a.double() @ guard @ guard.T)).to(a.dtype)
    return replace(plan, factors=factors, guards=guards)


def _guard(site: Site) -> Tensor:
    """G (d_in, k), with I − G Gᵀ = ε (C / mean(diag C) + ε I)⁻¹ on the k leading eigenvectors of C and I elsewhere.

    They come from the Nyström approximation Y (Ωᵀ Y)⁺ Yᵀ of C, where Y = C Ω. A wide layer has only W C, which gives
    Y for any Ω in the span of W's rows.
    """
    stats, weight = site.stats, site.weight
    wide, count = site.name in stats.cross, min(_DIRECTIONS, max(1, min(weight.shape) // 4))
    known = upload((stats.cross if wide else stats.covariance)[site.name], weight.device)
    mean = upload(stats.mean_square[site.name], weight.device) if wide else known.diagonal().mean()
    known = known / mean.clamp_min(1e-30)
    basis = upload(torch.randn(len(known), min(3 * count, len(known)), generator=site.generator), weight.device)
    with torch.autocast(weight.device.type, enabled=False):
        for _ in range(2):
            basis = torch.linalg.qr(times_thin(known, torch.linalg.qr(times_thin(known.T, basis)).Q)).Q
        product = times_thin(known.T, basis).double()
        core = (weight.double().T @ basis.double() if wide else basis.double()).T @ product
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # Values that the sums' rounding could have made are left out.
        scales = torch.where(values > 1e-5 * values[-1], values.rsqrt(), 0)
        directions, roots, _ = torch.linalg.svd(product @ (vectors * scales), full_matrices=False)
    variances = roots[:count].square()
    return (directions[:, :count] * (variances / (variances + _DAMPING)).sqrt()).bfloat16()
