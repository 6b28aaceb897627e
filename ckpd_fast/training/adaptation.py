"""How each method opens the backbone for training."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import adapt, runtime
from ckpd_fast.adapt import METHODS, find_layers, match
from ckpd_fast.config.schema import AdaptSettings, Config
from ckpd_fast.models import Backbone
from ckpd_fast.training import memory
from ckpd_fast.training.evidence import Verdict
from ckpd_fast.training.views import Views

# The library's own model is the backbone's child `net`. Users name layers as that library does.
_PREFIX = "net."
# That of LoRA's random start, whose learning rates then carry over.
_ROW_LENGTH = 3**-0.5


class Outcome(NamedTuple):
    """What a recipe did."""

    fitted: memory.Fitted | None
    steps: int
    frozen_stages: int
    plan: adapt.Plan | None = None
    """The adapters as they started."""
    trained: adapt.Plan | None = None
    """And as they were merged."""
    verdict: Verdict | None = None
    """If the session judged its update."""
    held_out: Tensor | None = None
    """The numbers of the session's images that were in no batch."""


def layer_name(name: str) -> str:
    return name.removeprefix(_PREFIX)


def _layers(backbone: Backbone, part: nn.Module) -> dict[str, Any]:
    return find_layers(part, convolutions=backbone.hierarchical)


def adaptable_blocks(backbone: Backbone, first: int = 0) -> list[str]:
    """From the block `first` on, the names of those with layers inside them."""
    named = list(zip(backbone.block_names, backbone.blocks, strict=True))[first:]
    return [name for name, block in named if any(_layers(backbone, block))]


def _expand(argument: str, patterns: list[str], backbone: Backbone) -> list[str]:
    """Patterns may use the names that are stored, so that a recipe outlives a renaming in the library."""
    layers, expanded = _layers(backbone, backbone.net), []
    stable = {name: layer_name(backbone.stable_name(_PREFIX + name)) for name in layers}
    for pattern in patterns:
        if not any(fnmatchcase(alias, pattern) for layer in layers.values() for alias in layer.aliases):
            wanted = {pattern, layer_name(backbone.stable_name(_PREFIX + pattern))}
            expanded += [name for name in layers if any(fnmatchcase(stable[name], p) for p in wanted)] or [pattern]
        else:
            expanded.append(pattern)
    match(argument, expanded, layers)
    return [_PREFIX + pattern for pattern in expanded]


def _first_block(backbone: Backbone, settings: AdaptSettings) -> int:
    """The earliest of the last `adapt.blocks` blocks, or an earlier one if `top_k` needs more layers than they have."""
    if not settings.blocks or settings.layers or not isinstance(settings.select, str):
        return 0
    blocks = backbone.blocks
    each = sum(min(layer.weight.shape) >= settings.rank for layer in _layers(backbone, blocks[-1]).values())
    return max(0, len(blocks) - max(settings.blocks, math.ceil((settings.top_k or 0) / max(each, 1))))


def first_stage(backbone: Backbone, settings: AdaptSettings) -> int:
    """How many leading stages later sessions are sure to leave as they are, as far as the settings tell."""
    method = METHODS.find("adapt.method", settings.method)
    if not method.adapters:
        return 0 if method.unfreezes else backbone.stages
    block = _first_block(backbone, settings)
    return block and block + 1


def _candidates(backbone: Backbone, settings: AdaptSettings) -> list[str]:
    blocks = adaptable_blocks(backbone, _first_block(backbone, settings))
    return _expand("adapt.layers", settings.layers or [f"{name}.*" for name in blocks], backbone)


def check_adaptable(backbone: Backbone, settings: AdaptSettings) -> None:
    """Refuse settings that the first incremental session would refuse, before a long base session is spent."""
    if not METHODS.find("adapt.method", settings.method).adapters:
        return
    layers = _layers(backbone, backbone)
    names, _ = match("adapt.layers", _candidates(backbone, settings), layers)
    sides = [min(layers[name].weight.shape) for name in names]
    if settings.rank > max(sides):
        raise ValueError(f"adapt.rank: expected 1 to {max(sides)} for this backbone, got {settings.rank}")
    fitting = sum(side >= settings.rank for side in sides)
    if not isinstance(settings.select, str):
        _expand("adapt.select", settings.select, backbone)
    elif (settings.top_k or 0) > fitting:
        raise ValueError(f"adapt.top_k: expected 1 to {fitting}, the number of candidate layers, got {settings.top_k}")


def open_backbone(
    backbone: Backbone, config: Config, carried: adapt.Plan | None, views: Views, old: Tensor, new: Tensor, seed: int
) -> adapt.Plan | None:
    """Make the method's part of the backbone trainable. Returns the plan of the adapters, if it has any.

    `old` and `new` are the items that calibration takes for the old classes and for the session's.
    """
    settings = config.adapt
    method = METHODS.find("adapt.method", settings.method)
    if method.unfreezes:
        backbone.unfreeze(len(backbone.blocks))
    if not method.adapters:
        return None
    plan = carried if method.once and carried else _plan(backbone, config, views, old, new, seed)
    adapt.inject(backbone, plan, dropout=settings.dropout, train=[])
    if method.needs_new if settings.fixed_a is None else settings.fixed_a:
        for a in adapt.adapter_parameters(backbone)[1::2]:
            a.requires_grad_(False)
    return plan


def open_for_base(backbone: Backbone, config: Config, views: Views, images: Tensor, seed: int) -> adapt.Plan | None:
    """Make the last `base.blocks` blocks trainable, whole or through adapters on all their linear layers.

    An adapter takes the directions of A from the method. B starts at zero and A's rows have one length, so that one
    learning rate suits every layer and method.
    """
    s, method = config.base, METHODS.find("base.method", config.base.method)
    if method.unfreezes:
        backbone.unfreeze(s.blocks)
    if not method.adapters:
        return None
    layers = [f"{_PREFIX}{name}.*" for name in adaptable_blocks(backbone, max(0, len(backbone.blocks) - s.blocks))]
    stats = _calibrate(backbone, config, views, images, layers, s.method, "paper")
    with views.reporter.stage("decompose"):
        plan = adapt.decompose(
            backbone,
            stats,
            s.rank,
            None,
            method=s.method,
            seed=seed,
            distributed=runtime.world_size() > 1,
            new=stats if method.needs_new else None,
        )
    factors = {name: (torch.zeros_like(b), _ROW_LENGTH * F.normalize(a)) for name, (b, a) in plan.factors.items()}
    adapt.inject(backbone, plan := replace(plan, factors=factors), train=[])
    return plan


def _calibrate(
    backbone: Backbone, config: Config, views: Views, items: Tensor, layers: list[str], method: str, scaling: Any
) -> adapt.Statistics:
    views.cache(items)
    chunks = views.reporter.track("replay", runtime.my_chunks(len(items), views.chunk_size))
    batches = ({"x": views.inputs(items[chunk]), "start": views.start} for chunk in chunks)
    with runtime.autocast(config.runtime.precision, backbone.device):
        return adapt.calibrate(
            backbone,
            batches,
            layers,
            method=method,
            scaling=scaling,
            distributed=runtime.world_size() > 1,
            convolutions=backbone.hierarchical,
        )


def _plan(backbone: Backbone, config: Config, views: Views, old: Tensor, new: Tensor, seed: int) -> adapt.Plan:
    s, reporter, distributed = config.adapt, views.reporter, runtime.world_size() > 1
    method, layers, fresh = s.method, _candidates(backbone, s), None
    stats = _calibrate(backbone, config, views, old, layers, method, s.scaling)
    if METHODS.find("adapt.method", method).needs_new:
        fresh = _calibrate(backbone, config, views, new, layers, method, s.scaling)
    with reporter.stage("decompose"):
        return adapt.decompose(
            backbone,
            stats,
            s.rank,
            s.top_k,
            method=method,
            select=s.select if isinstance(s.select, str) else _expand("adapt.select", s.select, backbone),
            adaptive_rank=s.adaptive_rank,
            damping=s.damping,
            seed=seed,
            distributed=distributed,
            new=fresh,
        )
