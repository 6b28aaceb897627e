"""From statistics to a plan: every candidate's spectrum, the choice of layers, and factors for the chosen."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ckpd_fast.adapt import _distributed
from ckpd_fast.adapt._arguments import check_choice, check_count, check_type, listing
from ckpd_fast.adapt._fingerprint import fingerprint, mismatch
from ckpd_fast.adapt._inject import refuse_injected
from ckpd_fast.adapt._layers import Layer, find_layers, look_up, match, refuse_named
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt._statistics import Statistics
from ckpd_fast.adapt.decomposition.methods import decomposing, split
from ckpd_fast.adapt.decomposition.scores import SCORES, Score, spread_ranks
from ckpd_fast.adapt.decomposition.site import Site, factor_dtype
from ckpd_fast.ops.svd import DEFAULT_MEMORY_BUDGET, SVD, map_batches
from ckpd_fast.runtime import download, failing_together

T = TypeVar("T")


def decompose(
    model: nn.Module,
    stats: Statistics,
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
) -> Plan:
    """Score every candidate layer, choose `top_k` of them, and split off their least important components.

    With Ĉ = C + damping · mean(diag C) · I and W Ĉ = U Σ Vᵀ, the `rank` smallest components give B = U_r √Σ_r and
    A = √Σ_r (Vᵀ Ĉ⁻¹)_r. The work runs on each layer's device. The model is not changed.

    Args:
        top_k: How many layers to adapt; None adapts every candidate. Not used when `select` is a list.
        method: Where the factors come from: `"ckpd"` (W Ĉ), `"svd"` (W), `"asvd"` (W scaled by the root of the mean
            |X|) or `"lora"` (B = 0, A random). It may be one that you registered. Scores always come from W Ĉ,
            so all methods adapt the same layers.
        select: `"asr"` or `"energy"` for the lowest scores, `"uniform"` for even spacing, a score that you
            registered, or a list of glob patterns.
        adaptive_rank: Share the parameters of the chosen adapters among them so that their scores are level.
        seed: For LoRA's A.
        distributed: Divide the layers among the ranks. All pass the same statistics and get the same plan.
        memory_budget: Bytes of scratch memory for one batch of layers. A layer that needs more runs alone.
        new: For `method="contrast"`, the statistics of the images to be learned. B is then 0, and A holds the input
            directions that they use most for each use by the old ones.
        mode: `"kpm"` takes the smallest components, to keep what the replayed data needs. `"ipm"` takes the largest,
            to learn the replayed task fast. Scores and the choice of layers are the same in both.
    """
    with failing_together(distributed):
        check_type("stats", stats, Statistics)
        how = decomposing(method)
        check_choice("mode", mode, ("kpm", "ipm"))
        if mode == "ipm" and not how.matrix:
            raise ValueError(f'mode: "ipm" needs a method that splits off components, which {method!r} does not')
        score = SCORES.find("select", select if isinstance(select, str) else "asr")
        if (how.magnitudes and not stats.magnitude) or (how.covariances and stats.cross):
            raise ValueError(f'stats: method="{method}" needs statistics from calibrate(..., method="{method}")')
        if not 0 <= damping < math.inf:
            raise ValueError(f"damping: expected a finite number of at least 0, got {damping}")
        if not memory_budget >= 1:
            raise ValueError(f"memory_budget: expected a positive number of bytes, got {memory_budget}")
        layers, skipped = _candidates(model, stats, rank)
        eligible, count = _eligible(model, layers, skipped, select, score, top_k)
        weights = {name: layer.weight for name, layer in layers.items()}
        _check_weights(weights, stats)
        if how.needs_new and not (isinstance(new, Statistics) and set(weights) <= set(new.covariance)):
            raise ValueError(
                f'new: method="{method}" needs calibrate(..., method="{method}") of the new images, on the same layers'
            )
    solver = SVD.pick("auto", *weights.values())
    generator = torch.Generator().manual_seed(seed)
    sites = {name: Site(name, weight, stats, damping, generator, new) for name, weight in weights.items()}

    def over(
        names: Sequence[str], matrix: Callable[[Site], Tensor], solve: Callable[[list[str], list[Tensor]], list[T]]
    ) -> list[T]:
        def work(share: list[str]) -> list[T]:
            def solve_batch(indices: list[int]) -> list[T]:
                batch = [share[index] for index in indices]
                return solve(batch, [matrix(sites[name]) for name in batch])

            return map_batches(solve_batch, [weights[name] for name in share], int(memory_budget))

        return _distributed.divide(work, names, layers) if distributed else work(list(names))

    def factors(name: str, u: Tensor, s: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        b, a = split(weights[name], u, s)
        return (b.cpu(), a.cpu()) if distributed else (b, a)

    def both(names: list[str], matrices: list[Tensor]) -> list[tuple[Tensor, tuple[Tensor, Tensor]]]:
        found = zip(names, solver.values_and_smallest(matrices, [rank] * len(names)), strict=True)
        return [(spectrum, factors(name, *triplet)) for name, (spectrum, triplet) in found]

    # Where there is nothing to choose, one eigenproblem gives a layer both its score and its factors.
    known = {}
    if how.matrix is Site.weighted and mode == "kpm" and count == len(eligible) and not adaptive_rank:
        known = dict(zip(eligible, over(eligible, Site.weighted, both), strict=True))
    rest = [name for name in layers if name not in known]
    scored = iter(over(rest, partial(Site.weighted, scoring=True), lambda _, batch: solver.singular_values(batch)))
    spectra = [known[name][0] if name in known else next(scored) for name in layers]
    curves = {name: score.curve(spectrum) for name, spectrum in zip(layers, spectra, strict=True)}
    scores = {name: float(curve[rank - 1]) for name, curve in curves.items()}
    selected = sorted(eligible, key=scores.__getitem__)[:count]
    ranks = dict.fromkeys(selected, rank)
    if adaptive_rank:
        widths = {name: sum(weights[name].shape) for name in selected}
        ranks = spread_ranks({name: curves[name] for name in selected}, widths, rank)

    def factorise(names: list[str], matrices: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        solve = solver.largest_left if mode == "ipm" else solver.smallest_triplets
        parts = solve(matrices, [ranks[name] for name in names])
        return [factors(name, *part) for name, part in zip(names, parts, strict=True)]

    if known:
        pairs = [known[name][1] for name in selected]
    elif how.factors:
        with torch.no_grad():
            pairs = [_checked(method, sites[name], *how.factors(sites[name], ranks[name])) for name in selected]
    elif how.matrix:
        pairs = over(selected, how.matrix, factorise)
    return Plan(
        scores=scores,
        selected=selected,
        factors={
            name: (b.to(weights[name].device), a.to(weights[name].device))
            for name, (b, a) in zip(selected, pairs, strict=True)
        },
        skipped=skipped,
        spectra=dict(zip(layers, spectra, strict=True)),
        fingerprints={name: fingerprint(weights[name]) for name in selected},
    )


def _candidates(model: nn.Module, stats: Statistics, rank: int) -> tuple[dict[str, Layer], dict[str, str]]:
    """The calibrated layers that are large enough for `rank`, and why each other layer is left out."""
    layers = look_up("stats", model, stats.layers)
    refuse_injected(model)
    sides = {name: min(layer.weight.shape) for name, layer in layers.items()}
    check_count("rank", rank, max(sides.values()), f"the largest short side among {listing(layers, 4)}")
    small = {name: f"rank {rank} is above its short side, {side}" for name, side in sides.items() if side < rank}
    refuse_named("rank", stats.named, small)
    return {name: layer for name, layer in layers.items() if name not in small}, stats.skipped | small


def _eligible(
    model: nn.Module,
    layers: Mapping[str, Layer],
    skipped: Mapping[str, str],
    select: str | Sequence[str],
    score: Score,
    top_k: int | None,
) -> tuple[list[str], int]:
    """The layers that `select` allows, and how many of them to take."""
    if isinstance(select, str):
        count = len(layers) if top_k is None else top_k
        unwatched = find_layers(model, convolutions=True).keys() - find_layers(model).keys() - {*layers, *skipped}
        hint = "; calibrate(..., convolutions=True) adds the convolutions" if unwatched else ""
        check_count("top_k", count, len(layers), f"the candidates are {listing(layers)}{hint}")
        return list(score.shortlist(list(layers), count)), count
    known = {
        name: layer
        for name, layer in find_layers(model, convolutions=True).items()
        if name in layers or name in skipped
    }
    names, named = match("select", select, known)
    usable = [name for name in names if name in layers]
    refuse_named("select", named if usable else names, skipped)
    return usable, len(usable)


def _checked(method: str, site: Site, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    if b.ndim != 2 or a.ndim != 2 or (len(b), a.shape[1]) != site.weight.shape or b.shape[1] != len(a):
        shapes = f"B {tuple(b.shape)} and A {tuple(a.shape)}"
        raise ValueError(f"method: {method!r} gave {shapes} for layer {site.name!r} of {tuple(site.weight.shape)}")
    return b.to(factor_dtype(site.weight)), a.to(factor_dtype(site.weight))


def _check_weights(weights: Mapping[str, Tensor], stats: Statistics) -> None:
    sketches = {name: fingerprint(weight) for name, weight in weights.items()}
    gaps = [mismatch(sketch, stats.fingerprints.get(name, sketch)) for name, sketch in sketches.items()]
    found = download([*sketches.values(), *gaps])
    for (name, weight), sketch, gap in zip(weights.items(), found, found[len(weights) :], strict=False):
        if not sketch.isfinite().all():
            raise ValueError(f"model: the weight of layer {name!r} has NaN or infinite values")
        if name in stats.cross:
            fits = stats.cross[name].shape == weight.shape and bool(gap <= 1e-4)
        else:
            fits = len(stats.covariance[name]) == weight.shape[1]
        if not fits:
            raise ValueError(f"stats: they were taken with another weight in layer {name!r}; calibrate again")
