"""The class through which a module computes with its adapters, or in int8.

An adapted module stays the same object, so its hooks and every reference to it keep working. It gains a child
`<weight>_adapter`, and its class becomes a subclass in which reading `<weight>` gives W' + BA. The original parameter
is unused until the merge. A `state_dict` has W' + BA under its key, so that it is also the trained plain model.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt._adapter import Adapter
from ckpd_fast.adapt._layers import Layer, is_conv1d

INT8 = "weight_int8"
"""The child through which a quantised linear layer computes: `child(x, W, bias)` or `child(x, W', bias, B, A)`."""
_SUFFIX = "_adapter"


def adapter_of(layer: Layer) -> Adapter | None:
    adapter = layer.owner._modules.get(layer.attribute + _SUFFIX)
    return adapter if isinstance(adapter, Adapter) else None


def attach(layer: Layer, adapter: Adapter) -> None:
    layer.owner.add_module(layer.attribute + _SUFFIX, adapter)
    reclass(layer.owner)


def detach(layer: Layer) -> None:
    delattr(layer.owner, layer.attribute + _SUFFIX)
    reclass(layer.owner)


def reclass(module: nn.Module) -> None:
    """Give the module the class that its children call for: its own again, once it has no adapter and no `INT8`."""
    base = original_class(module)
    adapted = tuple(key.removesuffix(_SUFFIX) for key, child in module._modules.items() if isinstance(child, Adapter))
    module.__class__ = _subclass(base, adapted) if adapted or INT8 in module._modules else base


def original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_unadapted", type(module))


def has_plain_forward(module: nn.Module) -> bool:
    """Whether calling the module computes x Wᵀ + bias and nothing else, as `nn.Linear` and `Conv1D` do."""
    return _is_plain_linear(original_class(module))


def _is_plain_linear(base: type) -> bool:
    author = next(kind for kind in base.__mro__ if "forward" in vars(kind))
    return author is nn.Linear or is_conv1d(author)


@cache
def _subclass(base: type[nn.Module], attributes: tuple[str, ...]) -> type[nn.Module]:
    """The class of a module in which `attributes` have adapters. With none, the module is only quantised."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return blank, (base, attributes), self.__getstate__()

    members: dict[str, Any] = {"_unadapted": base, "__reduce_ex__": reduce}
    if attributes:
        members |= {attribute: _weight_property(attribute) for attribute in attributes}
        members |= {"_replicate_for_data_parallel": _refuse_replication} | _weight_handling(base, attributes)
    # A subclass with a forward of its own keeps it, and reads the property.
    if _is_plain_linear(base):
        members["_transposed"] = any(map(is_conv1d, base.__mro__))
        members["forward"] = _linear_forward
    return type(f"{'Adapted' if attributes else 'Quantized'}{base.__name__}", (base,), members)


def blank(base: type, attributes: tuple[str, ...]) -> nn.Module:
    """An empty module for `pickle` to fill. Pickles call this by name."""
    return object.__new__(_subclass(base, attributes))


def _weight_property(attribute: str) -> property:
    def read(self: Any) -> Tensor:
        adapter, stored = self._modules[attribute + _SUFFIX], self._parameters[attribute]
        # Accelerate's offload reads the parameter by this name, and fills it from a state_dict: with W' + BA.
        return stored if stored.is_meta or adapter.b.is_meta or not adapter.enabled else adapter.weight(stored.dtype)

    return property(read)


def _weight_handling(base: Any, attributes: tuple[str, ...]) -> dict[str, Any]:
    """The methods through which a module's weights are saved, loaded and replaced, made to mean W' + BA."""

    def save(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        base._save_to_state_dict(self, destination, prefix, keep_vars)
        # With `keep_vars`, tracers ask for the parameters themselves.
        for attribute in () if keep_vars else attributes:
            adapter, stored = self._modules[attribute + _SUFFIX], destination[prefix + attribute]
            if not (stored.is_meta or adapter.b.is_meta):
                merged = adapter.layout.to_stored(adapter.merged(adapter.layout.to_matrix(stored)))
                destination[prefix + attribute] = merged.to(stored.dtype).contiguous()

    def load(self: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        plain = []
        for attribute in attributes:
            adapter, own = self._modules[attribute + _SUFFIX], f"{prefix}{attribute}{_SUFFIX}."
            stored, given = self._parameters[attribute], state.get(prefix + attribute)
            if getattr(given, "shape", None) != stored.shape:
                continue
            if not any(key.startswith(own) for key in state):
                plain.append((attribute, own))
            elif getattr(state.get(f"{own}frozen"), "shape", None) == adapter.frozen.shape and not stored.is_meta:
                # A checkpoint of this model's own training leaves its original weight, for `eject` and the like.
                adapter.frozen.copy_(state[f"{own}frozen"])
                if adapter.grows_from(stored, 1e-5):
                    state[prefix + attribute] = stored
                else:
                    adapter.grows_from(given, torch.inf)
        base._load_from_state_dict(self, state, prefix, *arguments)
        for attribute, own in plain:
            adapter = self._modules[attribute + _SUFFIX]
            adapter.rebase(self._parameters[attribute])
            state.update(adapter.state_dict(prefix=own, keep_vars=True))

    def assign(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        if name in attributes and isinstance(value, Tensor) and not value.is_meta:
            self._modules[name + _SUFFIX].rebase(value)

    return {"_save_to_state_dict": save, "_load_from_state_dict": load, "__setattr__": assign}


def _refuse_replication(self: Any) -> None:
    raise RuntimeError("nn.DataParallel cannot copy adapters; merge first, or use DistributedDataParallel after inject")


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    adapter, int8 = self._modules.get("weight" + _SUFFIX), self._modules.get(INT8)
    if adapter is not None and adapter.enabled:
        return adapter(input, self.bias, int8)
    if int8 is None:
        return self._unadapted.forward(self, input)
    return int8(input, self.weight.T if self._transposed else self.weight, self.bias)
