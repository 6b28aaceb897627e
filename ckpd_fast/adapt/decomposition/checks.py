"""What `decompose` settles before any work: which layers take part, and whether its arguments fit together."""

import math
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn

from ckpd_fast.adapt.calibration.few_rows import as_held
from ckpd_fast.adapt.calibration.needs import NEEDS
from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.decomposition.methods import Method, decomposing
from ckpd_fast.adapt.decomposition.scores import Score
from ckpd_fast.adapt.layers.adapter import factor_dtype
from ckpd_fast.adapt.layers.arguments import check_choice, check_count, check_type, listing
from ckpd_fast.adapt.layers.find import UNWATCHED_CONVOLUTION, Layer, find_layers, look_up, match, refuse_named
from ckpd_fast.adapt.layers.fingerprint import fingerprint, mismatch
from ckpd_fast.adapt.layers.subclass import refuse_injected, refuse_peft
from ckpd_fast.runtime import download


def find_method(method: str, mode: str, stats: Statistics) -> Method:
    """The method of that name, if it has this mode and can use these statistics."""
    check_type("stats", stats, Statistics)
    how = decomposing(method)
    check_choice("mode", mode, ("kpm", "ipm"))
    if mode == "ipm" and not how.matrix:
        raise ValueError(f'mode: "ipm" needs a method that splits off components, which {method!r} does not')
    needs = NEEDS.find("method", method)
    if (needs.magnitudes and not stats.magnitude) or (needs.covariances and stats.cross):
        raise ValueError(f'stats: method="{method}" needs statistics from calibrate(..., method="{method}")')
    return how


def check_numbers(damping: float, memory_budget: int) -> None:
    if not 0 <= damping < math.inf:
        raise ValueError(f"damping: expected a finite number of at least 0, got {damping}")
    if not memory_budget >= 1:
        raise ValueError(f"memory_budget: expected a positive number of bytes, got {memory_budget}")


def check_new(method: str, new: Statistics | None, names: Collection[str]) -> None:
    if not (isinstance(new, Statistics) and set(names) <= set(new.covariance)):
        raise ValueError(
            f'new: method="{method}" needs calibrate(..., method="{method}") of the new images, on the same layers'
        )


def find_candidates(model: nn.Module, stats: Statistics, rank: int) -> tuple[dict[str, Layer], dict[str, str]]:
    """The calibrated layers that are large enough for `rank`, and why each other layer is left out."""
    layers = look_up("stats", model, stats.layers)
    refuse_injected(model)
    refuse_peft(model)
    sides = {name: min(layer.shape) for name, layer in layers.items()}
    check_count("rank", rank, max(sides.values()), f"the largest short side among {listing(layers, 4)}")
    small = {name: f"rank {rank} is above its short side, {side}" for name, side in sides.items() if side < rank}
    refuse_named("rank", stats.named, small)
    return {name: layer for name, layer in layers.items() if name not in small}, stats.skipped | small


def find_eligible(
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
        unwatched |= {name for name, why in skipped.items() if why == UNWATCHED_CONVOLUTION}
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


def checked_factors(method: str, name: str, weight: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    if b.ndim != 2 or a.ndim != 2 or (len(b), a.shape[1]) != weight.shape or b.shape[1] != len(a):
        shapes = f"B {tuple(b.shape)} and A {tuple(a.shape)}"
        raise ValueError(f"method: {method!r} gave {shapes} for layer {name!r} of {tuple(weight.shape)}")
    return b.to(factor_dtype(weight)), a.to(factor_dtype(weight))


def checked_fingerprints(layers: Mapping[str, Layer], stats: Statistics) -> dict[str, Tensor]:
    """Each weight's fingerprint. It shows a weight that is not finite, or not the one that `stats` were taken with."""
    sketches, shapes = {}, {}
    for name, layer in layers.items():
        weight = layer.weight
        sketches[name], shapes[name] = fingerprint(weight), weight.shape
    stored = {name: sketch for name, sketch in stats.fingerprints.items() if name in layers}
    found = download([*sketches.values(), *(mismatch(sketches[name], sketch) for name, sketch in stored.items())])
    gaps = dict(zip(stored, found[len(layers) :], strict=True))
    for (name, shape), sketch in zip(shapes.items(), found, strict=False):
        if not sketch.isfinite().all():
            raise ValueError(f"model: the weight of layer {name!r} has NaN or infinite values")
        if name in stats.cross:
            fits = stats.cross[name].shape == shape and bool(gaps.get(name, 0) <= 1e-4)
        else:
            fits = name not in stats.covariance or as_held(stats.covariance)[name].shape[1] == shape[1]
        if not fits:
            raise ValueError(f"stats: they were taken with another weight in layer {name!r}; calibrate again")
    return sketches
