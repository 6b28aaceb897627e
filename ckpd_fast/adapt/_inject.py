"""Put a plan's adapters into a model, and fold them back into its weights."""

from dataclasses import replace

import torch
from torch import nn

from ckpd_fast.adapt._adapter import Adapter, adapter_of, attach, detach
from ckpd_fast.adapt._arguments import check_type, listing
from ckpd_fast.adapt._fingerprint import fingerprint, matches
from ckpd_fast.adapt._layers import Layer, find_layers, look_up
from ckpd_fast.adapt._plan import Plan

# Wide enough for the same model cast to bfloat16. Any B and A leave the outputs unchanged, so nothing needs it tighter.
_SAME_WEIGHT = 2e-2


def inject(model: nn.Module, plan: Plan, *, dropout: float = 0.0) -> None:
    """Split each selected layer into a frozen W' = W − BA and trainable B and A, in place. Outputs stay the same.

    The selected layers' own weight and bias stop requiring gradients; all other parameters are left as they are.
    In train mode, `dropout` acts on the input of A. Nothing changes if the plan does not fit the model.
    """
    check_type("plan", plan, Plan)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout: expected at least 0 and below 1, got {dropout}")
    layers = look_up("plan", model, plan.selected)
    refuse_injected(model)
    for layer in layers.values():
        _check_fit(layer, plan)
    with torch.inference_mode(False):
        adapters = [Adapter(layer, plan, dropout) for layer in layers.values()]
    for layer, adapter in zip(layers.values(), adapters, strict=True):
        attach(layer, adapter)
        _set_trainable(layer, False, False)
        # An optimizer would go on applying a gradient left from earlier training.
        for parameter in (layer.parameter, layer.bias):
            if parameter is not None:
                parameter.grad = None


def merge(model: nn.Module) -> Plan | None:
    """Set W = W' + BA in every adapted layer, and restore its module type, `state_dict` keys and `requires_grad`.

    Returns the plan with the trained factors, from which `inject` can resume, or None if there were no adapters.
    Nothing changes if any merged weight would be NaN or infinite.
    """
    injected = _injected(model)
    if not injected:
        return None
    with torch.no_grad():
        weights = [adapter.merged(layer.weight) for layer, adapter in injected]
    for (layer, _), weight in zip(injected, weights, strict=True):
        if not weight.isfinite().all():
            raise ValueError(f"model: the adapter of layer {layer.name!r} has diverged to NaN or infinite values")
    for (layer, adapter), weight in zip(injected, weights, strict=True):
        layer.weight.copy_(weight)
        detach(layer)
        _set_trainable(layer, *adapter.was_trainable)
    plan = injected[0][1].plan
    factors = {layer.name: (adapter.b.detach(), adapter.a.detach()) for layer, adapter in injected}
    return replace(
        plan,
        # The names differ from the plan's if a wrapper around the injected model, or a part of it, is merged.
        selected=plan.selected if set(plan.selected) == set(factors) else list(factors),
        factors=factors,
        fingerprints={layer.name: fingerprint(layer.weight) for layer, _ in injected},
    )


def adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    """B and A of every adapter in the model, in the model's order."""
    return [parameter for _, adapter in _injected(model) for parameter in (adapter.b, adapter.a)]


def train_adapters(model: nn.Module) -> None:
    """Put the adapters alone in train mode, in which their dropout acts."""
    for _, adapter in _injected(model):
        adapter.train()


def refuse_injected(model: nn.Module) -> None:
    if injected := _injected(model):
        names = listing(layer.name for layer, _ in injected)
        raise ValueError(f"model: it already has adapters, in {names}; merge them first")


def _injected(model: nn.Module) -> list[tuple[Layer, Adapter]]:
    return [(layer, adapter) for layer in find_layers(model).values() if (adapter := adapter_of(layer)) is not None]


def _check_fit(layer: Layer, plan: Plan) -> None:
    name, weight = layer.name, layer.weight
    if name not in plan.factors:
        raise ValueError(f"plan: it selects layer {name!r} but has no factors for it")
    b, a = plan.factors[name]
    if b.ndim != 2 or a.ndim != 2 or (b.shape[0], a.shape[1]) != weight.shape or b.shape[1] != a.shape[0]:
        shapes = f"B {tuple(b.shape)} and A {tuple(a.shape)}"
        raise ValueError(f"plan: {shapes} do not fit layer {name!r}, whose weight is {tuple(weight.shape)}")
    if not (b.isfinite().all() and a.isfinite().all()):
        raise ValueError(f"plan: the factors of layer {name!r} have NaN or infinite values")
    if name in plan.fingerprints and not matches(weight, plan.fingerprints[name], _SAME_WEIGHT):
        raise ValueError(f"plan: it was made for another weight in layer {name!r}; decompose this model")


def _set_trainable(layer: Layer, weight: bool, bias: bool) -> None:
    layer.parameter.requires_grad_(weight)
    if layer.bias is not None:
        layer.bias.requires_grad_(bias)
