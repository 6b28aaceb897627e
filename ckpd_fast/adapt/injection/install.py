"""Build a plan's adapters, attach them, and settle which parameters train."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.injection.record import noted, set_attribute
from ckpd_fast.adapt.layers import bitsandbytes
from ckpd_fast.adapt.layers.adapter import WRAP_LAST, Adapter, factor_dtype
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.fingerprint import matches, place_between
from ckpd_fast.adapt.layers.sharding import is_shard, reshard, whole
from ckpd_fast.adapt.layers.subclass import SUFFIX, adapters_in, refuse_peft, set_child, token_rows_in

# Wide enough for the same model cast to bfloat16. Any B and A leave the outputs unchanged, so nothing needs it tighter.
_SAME_WEIGHT = 2e-2
_HALF = (torch.bfloat16, torch.float16)


def check_injectable(model: nn.Module, dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout: expected at least 0 and below 1, got {dropout}")
    refuse_peft(model)
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(f"model: it is already wrapped. {WRAP_LAST}")


def make_adapters(layers: Mapping[str, Layer], plan: Plan, dropout: float) -> list[tuple[Layer, Adapter]]:
    """Check the plan against each layer, and build its adapter. The model is not changed."""
    summary, adapters = replace(plan, factors={}, fingerprints={}, start={}, guards={}), []
    for name, layer in layers.items():
        weight = layer.weight
        lacks_training = _check_fit(name, weight, layer.packed, plan)
        first = plan.start[name][:2] if lacks_training else plan.factors[name]
        b, a, b0, a0 = (x.to(weight.device, factor_dtype(weight)) for x in (*plan.factors[name], *first))
        guard = plan.guards[name].to(weight.device) if name in plan.guards else None
        adapter = Adapter(b, a, (b0, a0) if first[0].any() else None, guard, dropout)
        adapter.plan, adapter.origin = summary, None if lacks_training else plan.start.get(name)
        adapters.append((layer, adapter))
    return adapters


def install(model: nn.Module, adapters: list[tuple[Layer, Adapter]], freeze: bool) -> None:
    stopped = {id(p) for layer, _ in adapters for p in (layer.parameter, layer.bias)}
    for layer, adapter in adapters:
        set_child(layer.owner, layer.attribute + SUFFIX, adapter)
        if is_shard(weight := layer.parameter):
            from torch.distributed.fsdp import fully_shard

            fully_shard(adapter, mesh=weight.device_mesh)  # type: ignore[attr-defined]
    for tensor, before in noted(model):
        if before.trains:
            tensor.requires_grad_(True)
        elif freeze or id(tensor) in stopped:
            # An optimizer would go on applying a gradient left from earlier training.
            tensor.requires_grad_(False).grad = None
    if bitsandbytes.prepare_for_training(model):
        # `Trainer` refuses a model that says it is quantised, unless its adapters are PEFT's.
        for module in model.modules():
            if vars(module).get("is_quantized"):
                set_attribute(module, "is_quantized", False, until_merge=True)
    mark_saved(model)


def adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    """B and A of every adapter, in the model's order, and then the heads and token rows that train beside them.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> ckpd.inject(model, plan)
        >>> [tuple(parameter.shape) for parameter in ckpd.adapter_parameters(model)]
        [(16, 2), (2, 8)]
    """
    reshard(model)
    factors = [parameter for _, adapter in adapters_in(model) for parameter in (adapter.b, adapter.a)]
    heads: list = [tensor for tensor, before in noted(model) if before.trains]
    return factors + heads + [rows.rows for _, rows in token_rows_in(model) if rows.first is rows]


def train_adapters(model: nn.Module) -> None:
    """Put the adapters alone in train mode, in which their dropout acts."""
    for _, adapter in adapters_in(model):
        adapter.train()


def mark_saved(model: nn.Module) -> None:
    adapters_in(model)[0][1].saved = _sizes(model)


def has_unsaved_training(model: nn.Module) -> bool:
    """Since `inject`, `load_adapter` or `save_adapter`."""
    saved, now = adapters_in(model)[0][1].saved, _sizes(model).cpu()
    return saved is None or saved.shape != now.shape or not torch.allclose(saved.cpu(), now, rtol=1e-12, atol=0)


def _sizes(model: nn.Module) -> Tensor:
    sizes = [torch.linalg.vector_norm(whole(p), dtype=torch.float64) for p in adapter_parameters(model)]
    return torch.stack([size.to(sizes[0].device) for size in sizes])


def _check_fit(name: str, weight: Tensor, packed: bool, plan: Plan) -> bool:
    """Whether the plan is a trained one, and the layer is still as it was before that training."""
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
        # Rounding to half precision or fewer bits blurs the place, so there the nearer end is taken.
        if 0.1 < lacking < 0.9 and not (packed or any(weight.to(half).to(weight).equal(weight) for half in _HALF)):
            raise ValueError(
                f"plan: layer {name!r} holds only part of its training; inject it into the original model or the "
                "merged one, or load the merged model's state_dict"
            )
        expected = original if lacking > 0.5 else expected
    if not matches(weight, expected, bitsandbytes.SAME_WEIGHT if packed else _SAME_WEIGHT):
        raise ValueError(f"plan: it was made for another weight in layer {name!r}; decompose this model")
    return lacking > 0.5
