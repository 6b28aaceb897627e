"""From statistics to a plan, in three stages: spectra, selection and factors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.calibration.needs import NEEDS
from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.decomposition import checks
from ckpd_fast.adapt.decomposition.guard import guarded
from ckpd_fast.adapt.decomposition.methods import Method
from ckpd_fast.adapt.decomposition.passes import Passes
from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.decomposition.scores import SCORES, spread_ranks
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.decomposition.sites import Sites
from ckpd_fast.adapt.decomposition.solver import Pair, Solver
from ckpd_fast.adapt.layers.sharding import is_sharded
from ckpd_fast.ops.svd import DEFAULT_MEMORY_BUDGET, SVD
from ckpd_fast.runtime import failing_together

# Of a budget that covers both, for the statistics and for the solver. The rest is for activations and the factors.
_SHARE_OF_EACH = 0.4


def decompose(
    model: nn.Module,
    stats: Statistics | Iterable[Any],
    rank: int = 128,
    top_k: int | None = 6,
    *,
    method: str = "ckpd",
    select: str | Sequence[str] = "asr",
    adaptive_rank: bool = False,
    damping: float = 0.01,
    seed: int = 0,
    distributed: bool = False,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    new: Statistics | None = None,
    mode: str = "kpm",
    spectra: bool | None = None,
    calibration: Mapping[str, Any] | None = None,
) -> Plan:
    """Score every candidate layer, choose `top_k` of them, and split off their least important components.

    With Ĉ = C + damping · mean(diag C) · I and W Ĉ = U Σ Vᵀ, the `rank` smallest components give B = U_r √Σ_r and
    A = √Σ_r (Vᵀ Ĉ⁻¹)_r. The work runs on each layer's device. The model is not changed.

    Args:
        stats: From `calibrate`. Or the batches themselves, for a model whose statistics would not fit: it is then
            calibrated a few blocks at a time, with a forward pass for each few, and `memory_budget` covers both.
        top_k: How many layers to adapt; None adapts every candidate. Not used when `select` is a list.
        method: Where the factors come from: `"ckpd"` (W Ĉ), `"svd"` (W), `"asvd"` (W scaled by the root of the mean
            |X|), `"lora"` (B = 0, A random) or one that you registered. `"guarded"` is LoRA with A kept, at every step,
            from the input directions that the calibration data uses most: choose it to train without rehearsal.
            Scores always come from W Ĉ, so all methods adapt the same layers.
        select: `"asr"` or `"energy"` for the lowest scores, `"uniform"` for even spacing, a score that you
            registered, or a list of glob patterns.
        adaptive_rank: Share the parameters of the chosen adapters among them so that their scores are level.
        seed: For LoRA's A.
        distributed: Divide the layers among the ranks. All pass the same statistics and get the same plan.
        memory_budget: Bytes of scratch memory for one batch of layers. A layer that needs more runs alone.
        new: For `method="contrast"`, the statistics of the images to be learned. B is then 0, and A holds the input
            directions that they use most for each use by the old ones.
        mode: `"kpm"` takes the smallest components, to keep what the calibration data needs. `"ipm"` takes the largest,
            to learn that task fast. Scores and the choice of layers are the same in both.
        spectra: False finds only the spectra and scores that the choice of layers and ranks needs, or that come free.
            That is the default for `"guarded"` alone.
        calibration: With batches for `stats`, keyword arguments of `calibrate`, such as `layers` or `forward`.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
        >>> stats = ckpd.calibrate(model, [torch.randn(64, 16)])
        >>> plan = ckpd.decompose(model, stats, rank=4, select=["0"])
        >>> [tuple(factor.shape) for factor in plan.factors["0"]]
        [(32, 4), (4, 16)]
    """
    source: Statistics | Passes
    if isinstance(stats, Statistics):
        source = stats
    else:
        checks.check_numbers(damping, memory_budget)
        memory_budget = max(1, int(_SHARE_OF_EACH * memory_budget))
        source = Passes(model, stats, {"distributed": distributed, **(calibration or {})}, method, memory_budget)
        stats = source.first
    with failing_together(distributed):
        if stats is source and (calibration or not (stats.covariance or stats.cross)):
            raise ValueError("stats: expected batches, or else no calibration= and statistics with their matrices")
        how = checks.find_method(method, mode, stats)
        score = SCORES.find("select", select if isinstance(select, str) else "asr")
        checks.check_numbers(damping, memory_budget)
        layers, skipped = checks.find_candidates(model, stats, rank)
        eligible, count = checks.find_eligible(model, layers, skipped, select, score, top_k)
        fingerprints = checks.checked_fingerprints(layers, stats)
        if how.needs_new:
            checks.check_new(method, new, layers)
    sites = Sites(layers, source, damping, seed, new)
    # Gathering a sharded weight takes every rank, so there they all solve every layer.
    divided = distributed and not is_sharded(model)
    solver = Solver(sites, SVD.pick("auto", *sites.outlines.values()), mode == "ipm", int(memory_budget), divided)

    # Spectra: Σ of every W Ĉ. A layer that is sure to be chosen at this rank gets its factors from the same solve.
    sure = eligible if how.matrix is Site.weighted and count == len(eligible) and not adaptive_rank else []
    needed = eligible if sure or adaptive_rank or count < len(eligible) else []
    scored = list(layers) if spectra or (spectra is None and not how.guarded) else needed
    found, factors = _find_spectra(solver, scored, sure, rank)

    # Selection: the layers with the lowest scores, and their ranks.
    curves = {name: score.curve(spectrum) for name, spectrum in found.items()}
    scores = {name: float(curve[rank - 1]) for name, curve in curves.items()}
    selected = sorted(eligible, key=lambda name: scores.get(name, 0))[:count]
    ranks = dict.fromkeys(selected, rank)
    if adaptive_rank:
        widths = {name: sum(sites.outlines[name].shape) for name in selected}
        ranks = spread_ranks({name: curves[name] for name in selected}, widths, rank)

    # Factors: B and A of the selected layers.
    factors = factors or _find_factors(solver, method, how, ranks)
    plan = Plan(
        scores=scores,
        selected=selected,
        factors={name: _beside(sites.outlines[name], *factors[name]) for name in selected},
        skipped=skipped,
        spectra=found,
        fingerprints={name: fingerprints[name] for name in selected},
    )
    for group in sites.in_turn(selected) if how.guarded else ():
        part = guarded(replace(plan, selected=group, factors={name: plan.factors[name] for name in group}), sites)
        plan = replace(plan, factors=plan.factors | part.factors, guards=plan.guards | part.guards)
    return plan


def _find_spectra(
    solver: Solver, names: Sequence[str], sure: Sequence[str], rank: int
) -> tuple[dict[str, Tensor], dict[str, Pair]]:
    """The spectra of `names`, and the factors of those in `sure`."""
    both = solver.spectra_and_factors(sure, rank)
    spectra = {name: spectrum for name, (spectrum, _) in both.items()}
    spectra |= solver.spectra([name for name in names if name not in both])
    return {name: spectra[name] for name in names}, {name: pair for name, (_, pair) in both.items()}


def _find_factors(solver: Solver, method: str, how: Method, ranks: Mapping[str, int]) -> dict[str, Pair]:
    """From the components of the method's matrix, or from the method itself."""
    if how.matrix:
        return solver.factors(how.matrix, ranks)
    assert how.factors
    with torch.no_grad():
        groups = solver.sites.in_turn(list(ranks)) if NEEDS.find("method", method).covariances else [list(ranks)]
        found = {name: how.factors(solver.sites[name], ranks[name]) for group in groups for name in group}
    return {
        name: checks.checked_factors(method, name, solver.sites.outlines[name], *pair) for name, pair in found.items()
    }


def _beside(weight: Tensor, b: Tensor, a: Tensor) -> Pair:
    return b.to(weight.device), a.to(weight.device)
