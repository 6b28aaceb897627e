"""Pickles from releases up to 0.2. They name modules that have moved, and their adapters hold W' = W − B₀A₀."""

import pkgutil
import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from ckpd_fast import ops
from ckpd_fast.adapt.formats.checkpoints import watch
from ckpd_fast.adapt.injection.record import Before, record_of
from ckpd_fast.adapt.layers.adapter import Adapter, changed
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.fingerprint import fingerprint
from ckpd_fast.adapt.layers.subclass import SUFFIX, TOKENS, reclass

_ADAPT = "ckpd_fast.adapt"
_HERE = {"Adapter": "_OldAdapter", "PackedAdapter": "_OldAdapter", "Extras": "_Plain", "Whole": "_Plain"}
_HERE |= {"blank": "_blank", "_blank": "_blank", "Int8": "_OldInt8"}
_MOVED = {
    "Layout": f"{_ADAPT}.layers.find",
    "Plan": f"{_ADAPT}.decomposition.plan",
    "Statistics": f"{_ADAPT}.calibration.statistics",
    "TokenRows": f"{_ADAPT}.layers.token_rows",
}
_MODULES = (
    "_adapter _layers _packed_adapter _plan _quantize _statistics _subclass extras extras.record extras.token_rows"
)


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HERE and name not in _MOVED:
            raise AttributeError(name)
        return globals()[_HERE[name]] if name in _HERE else pkgutil.resolve_name(f"{_MOVED[name]}:{name}")


def register() -> None:
    for name in _MODULES.split():
        sys.modules[f"{_ADAPT}.{name}"] = _FormerModule(f"{_ADAPT}.{name}")


class _Plain(SimpleNamespace):
    pass


class _OldAdapter(nn.Module):
    pass


class _OldInt8(nn.Module):
    def forward(self, *arguments: Any) -> Any:
        start = arguments[5] if len(arguments) > 5 else None
        return ops.int8_linear(*arguments[:5], mean=self.mean, std=self.std, start=start)  # type: ignore[arg-type]


def _blank(base: type[nn.Module], *_: Any) -> nn.Module:
    """An empty module that becomes one of today's once `pickle` has filled it."""

    def fill(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = base
        module.__setstate__(state)
        for name, child in list(module._modules.items()):
            if isinstance(child, _OldAdapter):
                _migrate(Layer("", module, name.removesuffix(SUFFIX)), child)
        if (rows := module._modules.get(TOKENS)) is not None:
            vars(rows)["vocabulary"] = len(rows._buffers.pop("slots"))  # type: ignore[arg-type]
            rows._non_persistent_buffers_set.clear()
        reclass(module)
        watch(module, whole_model=False)

    return object.__new__(type(base.__name__, (base,), {"__setstate__": fill}))


def _migrate(layer: Layer, old: Any) -> None:
    start, origin = tuple(x.to(old.b) for x in old.start), None
    if layer.packed:
        first = old.b0, old.a0
    else:
        # W includes earlier training if the plan from `merge` was injected into its merged model.
        starts = [start, *(tuple(x.to(old.b) for x in pair) for pair in old.plan.factors.values())]
        fitting = [(b, a) for b, a in starts if (b.shape, a.shape) == (old.b.shape, old.a.shape)]
        first = min(
            fitting, key=lambda pair: float((changed(old.frozen, pair[0], pair[1], None) - layer.weight).norm())
        )
    if not all(map(torch.equal, first, start)):
        origin = *start, fingerprint(changed(layer.weight, start[0], start[1], first))
    new = Adapter(old.b, old.a, first if first[0].any() else None, None, old.dropout).train(old.training)
    # An optimizer in the same pickle holds these very parameters.
    new.b, new.a, new.origin = old.b, old.a, origin  # type: ignore[assignment]
    new.plan = replace(old.plan, factors={}, fingerprints={}, start={})
    layer.owner._modules[layer.attribute + SUFFIX] = new
    for name, parameter in layer.owner._parameters.items():
        for own, trainable in zip((layer.parameter, layer.bias), old.was_trainable, strict=True):
            if own is not None and parameter is own:
                record_of(layer.owner).tensors[name] = Before(trainable, None)
    record_of(layer.owner).thaw = vars(old).get("thaw", ())
    # These lay in one record for the whole model. Their modules may not have been filled yet.
    for each in getattr(vars(old).get("extras"), "whole", ()):
        before = Before(each.was_trainable, None, each.original, each.trains, each.travels, each.replaces)
        record_of(each.owner).tensors[each.attribute] = before
    for module in getattr(vars(old).get("extras"), "_allowed_to_train", ()):
        record_of(module).settings.append((None, "is_quantized", True, True))
