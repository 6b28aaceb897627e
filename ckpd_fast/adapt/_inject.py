"""Put a plan's adapters into a model, and fold them back into its weights or drop them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast.adapt._adapter import WRAP_LAST, Adapter
from ckpd_fast.adapt._arguments import check_type, listing
from ckpd_fast.adapt._fingerprint import fingerprint, matches, place_between
from ckpd_fast.adapt._layers import Layer, find_layers, look_up
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt._subclass import adapter_of, attach, detach

# Wide enough for the same model cast to bfloat16. Any B and A leave the outputs unchanged, so nothing needs it tighter.
_SAME_WEIGHT = 2e-2
_HALF = (torch.bfloat16, torch.float16)
_LOSS_WORTH_A_WARNING = 0.05


def inject(model: nn.Module, plan: Plan, *, dropout: float = 0.0, freeze: bool = False) -> None:
    """Split each selected layer into a frozen W' = W − BA and trainable B and A, in place. Outputs stay the same.

    The selected layers' own weight and bias stop requiring gradients, and with `freeze` so does every other parameter.
    In train mode, `dropout` acts on the input of A. Nothing changes if the plan does not fit the model.
    A plan from `merge` gives the trained outputs, on the merged model and on a copy of the original alike.
    """
    check_type("plan", plan, Plan)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout: expected at least 0 and below 1, got {dropout}")
    refuse_injected(model)
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(f"model: it is already wrapped. {WRAP_LAST}")
    layers = look_up("plan", model, plan.selected)
    untrained = [_check_fit(layer, plan) for layer in layers.values()]
    with torch.inference_mode(False):
        adapters = [
            Adapter(layer, plan, dropout, lacks) for layer, lacks in zip(layers.values(), untrained, strict=True)
        ]
    stopped = [p for layer in layers.values() for p in (layer.parameter, layer.bias) if p is not None]
    if freeze and adapters:
        adapters[0].thaw = tuple(p for p in model.parameters() if p.requires_grad)
        stopped += adapters[0].thaw
    for layer, adapter in zip(layers.values(), adapters, strict=True):
        attach(layer, adapter)
    for parameter in stopped:
        # An optimizer would go on applying a gradient left from earlier training.
        parameter.requires_grad_(False).grad = None


def merge(model: nn.Module) -> Plan | None:
    """Set W = W' + BA in every adapted layer, and restore its module type, `state_dict` keys and `requires_grad`.

    Returns the plan with the trained factors, from which `inject` can resume, or None if there were no adapters.
    Nothing changes if any merged weight would be NaN or infinite. Warns if half-precision weights round away much of
    the training.
    """
    injected = adapters_in(model)
    if not injected:
        return None
    _refuse_offloaded(layer for layer, _ in injected)
    with torch.no_grad():
        weights = [adapter.merged(layer.weight) for layer, adapter in injected]
    for (layer, _), weight in zip(injected, weights, strict=True):
        if not weight.to(layer.weight.dtype).isfinite().all():
            raise ValueError(f"model: the adapter of layer {layer.name!r} has diverged to NaN or infinite values")
    _warn_of_rounding([layer.weight for layer, _ in injected], weights)
    for (layer, adapter), weight in zip(injected, weights, strict=True):
        layer.parameter.detach().copy_(layer.layout.to_stored(weight))
        _remove(layer, adapter)
    plan = injected[0][1].plan
    factors = {layer.name: (adapter.b.detach(), adapter.a.detach()) for layer, adapter in injected}
    return replace(
        plan,
        # The names differ from the plan's if a wrapper around the injected model, or a part of it, is merged.
        selected=plan.selected if set(plan.selected) == set(factors) else list(factors),
        factors=factors,
        fingerprints={layer.name: fingerprint(layer.weight) for layer, _ in injected},
        start={layer.name: adapter.origin() for layer, adapter in injected if adapter.start},
    )


def eject(model: nn.Module) -> None:
    """Drop the adapters and their training. Every adapted layer is, bit for bit, as `inject` found it."""
    injected = adapters_in(model)
    _refuse_offloaded(layer for layer, _ in injected)
    for layer, adapter in injected:
        _remove(layer, adapter)


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside the block, every adapted layer computes with the weight that `inject` found."""
    injected = adapters_in(model)
    _refuse_offloaded(layer for layer, _ in injected)
    switched = [adapter for _, adapter in injected if adapter.enabled]
    for adapter in switched:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in switched:
            adapter.enabled = True


def adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    """B and A of every adapter in the model, in the model's order."""
    return [parameter for _, adapter in adapters_in(model) for parameter in (adapter.b, adapter.a)]


def train_adapters(model: nn.Module) -> None:
    """Put the adapters alone in train mode, in which their dropout acts."""
    for _, adapter in adapters_in(model):
        adapter.train()


def refuse_injected(model: nn.Module) -> None:
    if injected := adapters_in(model):
        names = listing(layer.name for layer, _ in injected)
        raise ValueError(f"model: it already has adapters, in {names}; merge them first")


def adapters_in(model: nn.Module) -> list[tuple[Layer, Adapter]]:
    layers = find_layers(model, convolutions=True).values()
    return [(layer, adapter) for layer in layers if (adapter := adapter_of(layer)) is not None]


def _check_fit(layer: Layer, plan: Plan) -> bool:
    """Whether the plan is a trained one, and the layer is still as it was before that training."""
    name, weight = layer.name, layer.weight
    if name not in plan.factors:
        raise ValueError(f"plan: it selects layer {name!r} but has no factors for it")
    b, a = plan.factors[name]
    if b.ndim != 2 or a.ndim != 2 or (b.shape[0], a.shape[1]) != weight.shape or b.shape[1] != a.shape[0]:
        shapes = f"B {tuple(b.shape)} and A {tuple(a.shape)}"
        raise ValueError(f"plan: {shapes} do not fit layer {name!r}, whose weight is {tuple(weight.shape)}")
    if not (b.isfinite().all() and a.isfinite().all()):
        raise ValueError(f"plan: the factors of layer {name!r} have NaN or infinite values")
    if name not in plan.fingerprints:
        return name in plan.start
    expected, lacking = plan.fingerprints[name], 0.0
    if name in plan.start and expected.shape == weight.shape[:1]:
        original = plan.start[name][2]
        lacking = place_between(weight, expected, original)
        # Rounding to half precision blurs the place, so there the nearer end is taken.
        if 0.1 < lacking < 0.9 and not any(torch.equal(weight.to(half).to(weight), weight) for half in _HALF):
            raise ValueError(
                f"plan: layer {name!r} holds only part of its training; inject it into the original model or the "
                "merged one, or load the merged model's state_dict"
            )
        expected = original if lacking > 0.5 else expected
    if not matches(weight, expected, _SAME_WEIGHT):
        raise ValueError(f"plan: it was made for another weight in layer {name!r}; decompose this model")
    return lacking > 0.5


def _refuse_offloaded(layers: Iterable[Layer]) -> None:
    if absent := [layer.name for layer in layers if layer.parameter.is_meta]:
        raise ValueError(
            f"model: the weights of {listing(absent)} are offloaded; inject or merge first, and offload afterwards"
        )


def _warn_of_rounding(originals: list[Tensor], merged: list[Tensor]) -> None:
    pairs = [(old, new) for old, new in zip(originals, merged, strict=True) if old.dtype != new.dtype]
    change = sum(float((new - old).square().sum()) for old, new in pairs)
    lost = sum(float((new - new.to(old.dtype)).square().sum()) for old, new in pairs)
    if lost > _LOSS_WORTH_A_WARNING**2 * change:
        warnings.warn(
            f"merge: rounding to {pairs[0][0].dtype} loses {(lost / change) ** 0.5:.0%} of what was trained. To keep "
            "it, call model.float() before merge, or inject the returned plan into a float32 copy of the original",
            RuntimeWarning,
            stacklevel=3,
        )


def _remove(layer: Layer, adapter: Adapter) -> None:
    detach(layer)
    for parameter, trainable in zip((layer.parameter, layer.bias), adapter.was_trainable, strict=True):
        if parameter is not None:
            parameter.requires_grad_(trainable)
    for parameter in adapter.thaw:
        parameter.requires_grad_(True)
