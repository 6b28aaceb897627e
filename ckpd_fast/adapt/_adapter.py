"""An adapter, and the class through which a module computes with it.

An adapted module stays the same object, so its hooks and every reference to it keep working. It gains a child
`<weight>_adapter`, and its class becomes a subclass in which reading `<weight>` gives W' + BA. The original parameter
stays under its own key, unused until the merge.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import ops
from ckpd_fast.adapt._layers import Layer, is_conv1d
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt._site import factor_dtype

_SUFFIX = "_adapter"


class Adapter(nn.Module):
    """W = W' + BA: the buffer `frozen` (d_out, d_in), and the parameters `b` (d_out, r) and `a` (r, d_in).

    All three are at least float32, so that a half-precision W loses nothing by the split.
    """

    frozen: Tensor

    def __init__(self, layer: Layer, plan: Plan, dropout: float) -> None:
        super().__init__()
        weight = layer.weight
        b, a = (factor.detach().to(weight.device, factor_dtype(weight)) for factor in plan.factors[layer.name])
        self.b = nn.Parameter(b.clone(memory_format=torch.contiguous_format))
        self.a = nn.Parameter(a.clone(memory_format=torch.contiguous_format))
        self.register_buffer("frozen", self._remainder(weight))
        self.dropout = dropout
        self.transposed = layer.transposed
        self.plan = plan
        self.was_trainable = (layer.parameter.requires_grad, layer.bias is not None and layer.bias.requires_grad)
        self.train(layer.owner.training)

    def extra_repr(self) -> str:
        return f"rank={len(self.a)}, dropout={self.dropout}"

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """x (W' + BA)ᵀ + bias, for x (..., d_in). Dropout acts on the input of A alone."""
        if self.training and self.dropout:
            low_rank = F.linear(F.linear(F.dropout(x, self.dropout), self.a.to(x.dtype)), self.b.to(x.dtype))
            return F.linear(x, self.frozen.to(x.dtype), bias) + low_rank
        return ops.adapter_linear(x, self.frozen, self.b, self.a, bias)

    def weight(self, dtype: torch.dtype) -> Tensor:
        """W' + BA in the module's own layout, for code that applies the weight itself.

        The input is out of reach here, so dropout removes the same input channels from every row of the call.
        """
        a: Tensor = self.a
        if self.training and self.dropout:
            a = a * F.dropout(a.new_ones(a.shape[1]), self.dropout)
        with torch.autocast(a.device.type, enabled=False):
            weight = torch.addmm(self.frozen, self.b, a).to(dtype)
        return weight.T if self.transposed else weight

    def merged(self, original: Tensor) -> Tensor:
        """W' + BA, written as the original W plus a change that is exactly zero if B and A have not moved."""
        return (original + (self.frozen - self._remainder(original))).to(original.dtype)

    def _remainder(self, weight: Tensor) -> Tensor:
        # Float64 is not subject to autocast or TF32, so injection and merge round the same way.
        remainder = weight.double() - self.b.detach().double() @ self.a.detach().double()
        return remainder.to(self.b.dtype).contiguous()


def adapter_of(layer: Layer) -> Adapter | None:
    adapter = layer.owner._modules.get(layer.attribute + _SUFFIX)
    return adapter if isinstance(adapter, Adapter) else None


def attach(layer: Layer, adapter: Adapter) -> None:
    layer.owner.add_module(layer.attribute + _SUFFIX, adapter)
    _reclass(layer.owner)


def detach(layer: Layer) -> None:
    delattr(layer.owner, layer.attribute + _SUFFIX)
    _reclass(layer.owner)


def _reclass(module: nn.Module) -> None:
    base: type = getattr(type(module), "_unadapted", type(module))
    adapted = tuple(key.removesuffix(_SUFFIX) for key, child in module._modules.items() if isinstance(child, Adapter))
    module.__class__ = _adapted_class(base, adapted) if adapted else base


@cache
def _adapted_class(base: type[nn.Module], attributes: tuple[str, ...]) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return _blank, (base, attributes), self.__getstate__()

    members: dict[str, Any] = {attribute: _weight_property(attribute) for attribute in attributes}
    members |= {"_unadapted": base, "__reduce_ex__": reduce}
    # A subclass with a forward of its own keeps it, and reads the property.
    author = next(kind for kind in base.__mro__ if "forward" in vars(kind))
    if "weight" in attributes and (author is nn.Linear or is_conv1d(author)):
        members["forward"] = _linear_forward
    return type(f"Adapted{base.__name__}", (base,), members)


def _blank(base: type, attributes: tuple[str, ...]) -> nn.Module:
    return object.__new__(_adapted_class(base, attributes))


def _weight_property(attribute: str) -> property:
    child = attribute + _SUFFIX
    return property(lambda self: self._modules[child].weight(self._parameters[attribute].dtype))


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    return self.weight_adapter(input, self.bias)
