"""The class through which a module computes with its adapters, its trained token rows, or in int8.

An adapted module stays the same object, so its hooks and every reference to it keep working. It gains a child
`<weight>_adapter`, and its class becomes a subclass in which reading `<weight>` gives W' + BA. The original parameter
is unused until the merge. A `state_dict` has W' + BA under its key, so that it is also the trained plain model.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.adapt._adapter import Adapter
from ckpd_fast.adapt._bitsandbytes import bits_of
from ckpd_fast.adapt._layers import Layer, is_conv1d
from ckpd_fast.adapt._state_dict import table_handling, weight_handling
from ckpd_fast.adapt.extras.token_rows import TokenRows

INT8 = "weight_int8"
"""The child through which a quantised linear layer computes: `child(x, W, bias)` or `child(x, W', bias, B, A)`."""
TOKENS = "weight_tokens"
"""The child that holds a table's `TokenRows`."""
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


def base_parameters(model: nn.Module, aliases: bool = False) -> dict[str, nn.Parameter]:
    """The model's parameters without those that were injected. With `aliases`, a tied one has each of its names."""
    ours = {id(p) for module in model.modules() if isinstance(module, Adapter | TokenRows) for p in module.parameters()}
    return {name: p for name, p in model.named_parameters(remove_duplicate=not aliases) if id(p) not in ours}


def base_tensors(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each such parameter and of each saved buffer, under all its names."""
    return {
        f"{prefix}.{attribute}".removeprefix("."): (module, attribute)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, Adapter | TokenRows)
        for attribute, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and attribute not in module._non_persistent_buffers_set
    }


def reclass(module: nn.Module) -> None:
    """Give the module the class that its children call for: its own again, once it has none of ours."""
    base: type = original_class(module)
    tokens = TOKENS in module._modules
    adapted = tuple(key.removesuffix(_SUFFIX) for key, child in module._modules.items() if isinstance(child, Adapter))
    module.__class__ = _subclass(base, adapted, tokens) if adapted or tokens or INT8 in module._modules else base


def original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_unadapted", type(module))


def has_plain_forward(module: nn.Module) -> bool:
    """Whether calling the module computes x Wᵀ + bias and nothing else, as `nn.Linear` and `Conv1D` do."""
    return _is_plain_linear(original_class(module))


def _author_of_forward(base: type) -> type:
    return next(kind for kind in base.__mro__ if "forward" in vars(kind))


def _is_plain_linear(base: type) -> bool:
    return (author := _author_of_forward(base)) is nn.Linear or is_conv1d(author)


@cache
def _subclass(base: type[nn.Module], attributes: tuple[str, ...], tokens: bool) -> type[nn.Module]:
    """The class of a module in which `attributes` have adapters. With none and no `tokens`, it is only quantised."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return blank, (base, attributes, tokens), self.__getstate__()

    members: dict[str, Any] = {"_unadapted": base, "__reduce_ex__": reduce}
    if attributes or tokens:
        members["_replicate_for_data_parallel"] = _refuse_replication
    if bits_of(base):
        # bitsandbytes reads, saves and loads `weight` itself, so that stays the packed parameter.
        members["forward"] = _packed_forward
    elif attributes:
        members |= {attribute: _weight_property(attribute) for attribute in attributes}
        members |= weight_handling(base, {attribute: attribute + _SUFFIX for attribute in attributes})
    elif tokens:
        members |= {"weight": property(_table)} | table_handling(base, TOKENS)
    # A subclass with a forward of its own keeps it, and reads the property.
    if _is_plain_linear(base):
        members |= {"forward": _linear_forward, "_transposed": any(map(is_conv1d, base.__mro__))}
    elif _author_of_forward(base) is nn.Embedding:
        members["forward"] = _embedding_forward
    return type(f"{'Adapted' if attributes or tokens else 'Quantized'}{base.__name__}", (base,), members)


def blank(base: type, attributes: tuple[str, ...], tokens: bool = False) -> nn.Module:
    """An empty module for `pickle` to fill. Pickles call this by name."""
    return object.__new__(_subclass(base, attributes, tokens))


def _weight_property(attribute: str) -> property:
    def read(self: Any) -> Tensor:
        adapter, stored = self._modules[attribute + _SUFFIX], self._parameters[attribute]
        # Accelerate's offload reads the parameter by this name, and fills it from a state_dict: with W' + BA.
        return stored if stored.is_meta or adapter.b.is_meta or not adapter.enabled else adapter.weight(stored.dtype)

    return property(read)


def _table(self: Any) -> Tensor:
    rows, stored = _rows(self), self._parameters["weight"]
    if rows is None or stored.is_meta:
        return stored
    table = rows.table(stored)
    if not torch.compiler.is_compiling():
        # transformers' `tie_weights` insists on a parameter, and assigns it to the tied modules, which know it by this.
        table._is_param, table.read_from = True, id(stored)
    return table


def _refuse_replication(self: Any) -> None:
    raise RuntimeError("nn.DataParallel cannot copy adapters; merge first, or use DistributedDataParallel after inject")


def _enabled(module: nn.Module, child: str) -> Any:
    found: Any = module._modules.get(child)
    return found if found is not None and found.enabled else None


def _rows(module: nn.Module) -> Any:
    """None also if they are offloaded. Accelerate then fills the table from a `state_dict`, trained rows included."""
    rows = _enabled(module, TOKENS)
    return None if rows is None or rows.first.rows.is_meta else rows


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    int8 = self._modules.get(INT8)
    if (adapter := _enabled(self, "weight" + _SUFFIX)) is not None:
        return adapter(input, self.bias, int8)
    if (rows := _rows(self)) is not None:
        logits = (F.linear if int8 is None else int8)(input, self._parameters["weight"], self.bias)
        return rows.project(input, logits, self.bias)
    if int8 is None:
        return self._unadapted.forward(self, input)
    return int8(input, self.weight.T if self._transposed else self.weight, self.bias)


def _embedding_forward(self: Any, input: Tensor) -> Tensor:
    """Looks up the rows that it needs, where reading `weight` would build the whole table."""
    adapter, rows, stored = _enabled(self, "weight" + _SUFFIX), _rows(self), self._parameters["weight"]
    offloaded = adapter is not None and adapter.b.is_meta
    if self.max_norm is not None or self.scale_grad_by_freq or offloaded or (adapter is None and rows is None):
        return self._unadapted.forward(self, input)
    if adapter is not None:
        return adapter.embed(input, self.padding_idx).to(stored.dtype)
    return rows.embed(input, F.embedding(input, stored, self.padding_idx, sparse=self.sparse), self.padding_idx)


def _packed_forward(self: Any, x: Tensor) -> Tensor:
    y, adapter = self._unadapted.forward(self, x), _enabled(self, "weight" + _SUFFIX)
    return y if adapter is None else adapter.added_to(y, x)
