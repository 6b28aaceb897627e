"""The class through which a module computes with its adapters or its trained token rows.

An adapted module stays the same object, so its hooks and every reference to it keep working. It keeps its weight as it
is, and gains a child `<weight>_adapter` or `weight_tokens`.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.adapt.layers.adapter import Adapter
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.bitsandbytes import bits_of
from ckpd_fast.adapt.layers.find import Layer, find_layers, is_conv1d, is_wrapped
from ckpd_fast.adapt.layers.token_rows import TokenRows

INT8 = "weight_int8"
"""If a linear layer has this attribute, it applies W through it: `int8(x, W, bias)` or `(x, W, bias, B, A, start)`."""
TOKENS = "weight_tokens"
"""The child that holds a table's `TokenRows`."""
SUFFIX = "_adapter"


def adapter_of(layer: Layer) -> Adapter | None:
    adapter = layer.owner._modules.get(layer.attribute + SUFFIX)
    return adapter if isinstance(adapter, Adapter) else None


def adapters_in(model: nn.Module) -> list[tuple[Layer, Adapter]]:
    layers = find_layers(model, convolutions=True, embeddings=True).values()
    return [(layer, adapter) for layer in layers if (adapter := adapter_of(layer)) is not None]


def token_rows_in(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    return [(module, module._modules[TOKENS]) for module in model.modules() if TOKENS in module._modules]


def refuse_injected(model: nn.Module) -> None:
    if injected := adapters_in(model):
        names = listing(layer.name for layer, _ in injected)
        raise ValueError(f"model: it already has adapters, in {names}; merge keeps their training, and eject drops it")


def refuse_peft(model: nn.Module) -> None:
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise ValueError(
            "model: it has PEFT's adapters. Use the model from its merge_and_unload() or unload(); "
            "to_peft(model, plan) then gives a PEFT model again"
        )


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


def held(owner: nn.Module, attribute: str) -> Any:
    """A module's parameter or buffer itself, also during a forward pass."""
    return owner._parameters[attribute] if attribute in owner._parameters else owner._buffers.get(attribute)


def set_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Add one of our children or remove it. The module has its own class again once it has none."""
    if child is None:
        del module._modules[name]
    else:
        module.add_module(name, child.train(module.training))
    reclass(module)


def reclass(module: nn.Module) -> None:
    base: type = original_class(module)
    tokens = TOKENS in module._modules
    adapted = tuple(key.removesuffix(SUFFIX) for key, child in module._modules.items() if isinstance(child, Adapter))
    module.__class__ = _subclass(base, adapted, tokens) if adapted or tokens or INT8 in module._modules else base


def original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_unadapted", type(module))


def has_plain_forward(module: nn.Module) -> bool:
    """Whether calling the module computes x Wᵀ + bias and nothing else, as `nn.Linear` and `Conv1D` do."""
    return _is_plain_linear(original_class(module))


def through_adapter(layer: Layer, x: Tensor, int8: Callable[..., Tensor] | None) -> Tensor | None:
    """The layer's output for x (..., d_in), or None if it has no enabled adapter."""
    adapter = _enabled(layer.owner, layer.attribute + SUFFIX)
    return None if adapter is None else adapter("linear", x, layer.layout.to_matrix(layer.parameter), layer.bias, int8)


def _author_of_forward(base: type) -> type:
    return next(kind for kind in base.__mro__ if "forward" in vars(kind))


def _is_plain_linear(base: type) -> bool:
    return (author := _author_of_forward(base)) is nn.Linear or is_conv1d(author)


@cache
def _subclass(base: type[nn.Module], attributes: tuple[str, ...], tokens: bool) -> type[nn.Module]:
    """The class of a module in which `attributes` have adapters."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return blank, (base, attributes, tokens), self.__getstate__()

    members: dict[str, Any] = {"_unadapted": base, "__reduce_ex__": reduce, "_replicate_for_data_parallel": _refuse}
    if bits_of(base):
        members["forward"] = _quantised_forward
    else:
        members |= {name: _weight_property(name) for name in (("weight",) if tokens else attributes)}
    # Any other module keeps its forward, which reads the property.
    if _is_plain_linear(base):
        members |= {"forward": _linear_forward, "_transposed": any(map(is_conv1d, base.__mro__))}
    elif _author_of_forward(base) is nn.Embedding:
        members["forward"] = _embedding_forward
    return type(f"Adapted{base.__name__}", (base,), members)


def blank(base: type, attributes: tuple[str, ...], tokens: bool = False) -> nn.Module:
    """An empty module for `pickle` to fill. Pickles call this by name."""
    return object.__new__(_subclass(base, attributes, tokens))


def _weight_property(attribute: str) -> property:
    """The module's own parameter, but the trained weight for a forward pass that applies it itself."""

    def read(self: Any) -> Tensor:
        stored = self._parameters[attribute]
        if stored.is_meta or is_wrapped(stored) or not (torch.compiler.is_compiling() or _read_by_a_forward_pass()):
            return stored
        if (adapter := _enabled(self, attribute + SUFFIX)) is not None:
            layout = Layer("", self, attribute).layout
            return layout.to_stored(adapter("weight", layout.to_matrix(stored)))
        return stored if (rows := _enabled(self, TOKENS)) is None else rows("table", stored)

    return property(read)


def _read_by_a_forward_pass() -> bool:
    """The stack tells. Hooks would miss a direct call of `forward`, and a flag would outlive an interrupted pass."""
    frame: Any = sys._getframe()
    # Accelerate's offload moves the parameter itself, from inside the pass.
    while frame and not frame.f_globals.get("__name__", "").startswith("accelerate."):
        if frame.f_code.co_name in ("forward", "_call_impl"):
            return True
        frame = frame.f_back
    return False


def _refuse(self: Any) -> None:
    raise RuntimeError("nn.DataParallel cannot copy adapters; merge first, or use DistributedDataParallel after inject")


def _enabled(module: nn.Module, child: str) -> Any:
    found: Any = module._modules.get(child)
    return found if found is not None and found.enabled else None


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    weight, int8 = self._parameters["weight"], getattr(self, INT8, None)
    matrix = weight.T if self._transposed else weight
    if (adapter := _enabled(self, "weight" + SUFFIX)) is not None:
        if is_wrapped(weight):
            return _quantised_forward(self, input)
        return adapter("linear", input, matrix, self.bias, int8)
    if (rows := _enabled(self, TOKENS)) is not None:
        return rows("project", input, (int8 or F.linear)(input, matrix, self.bias), self.bias)
    return self._unadapted.forward(self, input) if int8 is None else int8(input, matrix, self.bias)


def _quantised_forward(self: Any, x: Tensor) -> Tensor:
    """Only the library that quantised W can apply it."""
    y, adapter = self._unadapted.forward(self, x), _enabled(self, "weight" + SUFFIX)
    return y if adapter is None else adapter("added", x, y)


def _embedding_forward(self: Any, input: Tensor) -> Tensor:
    """Looks up the rows that it needs, where reading `weight` would build the whole table."""
    child = _enabled(self, "weight" + SUFFIX) or _enabled(self, TOKENS)
    if child is None or self.max_norm is not None or self.scale_grad_by_freq:
        return self._unadapted.forward(self, input)
    y = F.embedding(input, self._parameters["weight"], self.padding_idx, sparse=self.sparse)
    return child("embed", input, y, self.padding_idx)
