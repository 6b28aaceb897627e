"""Takes over the functions that a module calls itself: attention, GELU, and `F.linear` on a bare weight."""

from collections.abc import Callable, Iterator
from functools import cache
from inspect import isfunction, unwrap
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckpd_fast import adapt, ops
from ckpd_fast.ops.blocks import activation, attention_refusal
from ckpd_fast.ops.tracing import needs_plain_pytorch
from ckpd_fast.patching import forwards, linear

_NAMES = frozenset({"scaled_dot_product_attention", "gelu", "multi_head_attention_forward", "ALL_ATTENTION_FUNCTIONS"})
# With fewer, as in decoding, laying out the keys takes longer than attending to them.
_FEWEST_QUERIES = 8
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# A mode is off while it handles a function, so it cannot see the calls inside this one. The copy skips the hand-over.
_multi_head_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def names_used(module: nn.Module) -> frozenset[str]:
    kind: type = type(module)
    return _names_used(kind)


@cache
def _names_used(kind: type) -> frozenset[str]:
    """The globals and attributes that a class's methods name, and those that the functions among them name."""
    ancestors = (base for base in kind.__mro__ if "forward" in vars(base) and base is not nn.Module)
    methods = [
        unwrap(f) for base in ancestors for name, f in vars(base).items() if isfunction(f) and "init" not in name
    ]
    called = [f.__globals__.get(name) for f in methods if isfunction(f) for name in f.__code__.co_names]
    ours = (f for f in methods + called if isfunction(f))
    return frozenset(name for f in ours for name in f.__code__.co_names)


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith(("attention", "attn"))


def has_fast_path(module: nn.Module) -> bool:
    """Without gradients, PyTorch's encoder layer skips its children, unless a mode such as ours is active."""
    return isinstance(module, nn.TransformerEncoderLayer)


def may_call(module: nn.Module) -> bool:
    return is_attention(module) or has_fast_path(module) or bool(names_used(module) & _NAMES)


class Router:
    """The replacement of such a module's `forward`."""

    def __init__(self, layers: list[adapt.Layer]) -> None:
        self.layers = layers
        """Those whose weights the module applies itself."""
        self.log: dict[str, str | None] | None = None
        """If set, it gets each kind of call that was seen, and why it was left to PyTorch."""

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if needs_plain_pytorch("auto") or any(x.is_nested or not x.is_cpu for x in inputs):
            return forwards.stock(module, *args, **kwargs)
        with _Routing(self):
            return forwards.stock(module, *args, **kwargs)


class _Routing(TorchFunctionMode):
    def __init__(self, router: Router) -> None:
        super().__init__()
        self._router = router
        self._adapted: tuple[Any, ...] = None, None, None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            named = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
            q, k, v, mask = named["query"], named["key"], named["value"], named.get("attn_mask")
            if self._takes("attention", attention_refusal(q, k, v, mask)) and q.shape[2] >= _FEWEST_QUERIES:
                return ops.attention(**named)
        elif func is F.gelu and len(args) == 1 and self._takes("GELU", None):
            return activation(args[0], kind="gelu_tanh" if kwargs.get("approximate") == "tanh" else "gelu")
        elif not torch.compiler.is_compiling():
            if func is F.linear and len(args) > 1 and (y := self._linear(*args, **kwargs)) is not None:
                return y
            if func is F.multi_head_attention_forward:
                with self:
                    return _multi_head_attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _takes(self, kind: str, refusal: str | None) -> bool:
        if self._router.log is not None:
            self._router.log[kind] = refusal
        return refusal is None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """A module may apply q, k and v one by one, as ranges of the rows."""
        for layer in self._router.layers:
            own: Any = layer.owner._parameters.get(layer.attribute)
            if (int8 := linear.int8_of(layer)) is None or not linear.is_plain(own) or not int8.takes(x):
                continue
            same_rows = (weight.stride(), weight.shape[1:]) == (own.stride(), own.shape[1:])
            if weight is own or (weight._base is own and same_rows):
                return None if int8.trains(weight, layer.owner) else int8(x, weight, bias)
            # An adapted module makes its weight anew at each read, so that call is known by its bias.
            whole = layer.bias if layer.attribute in ("weight", "in_proj_weight") else None
            if bias is not None and whole is not None and (bias is whole or bias._base is whole):
                if self._adapted[0] is not x or self._adapted[1] is not layer:
                    self._adapted = x, layer, adapt.through_adapter(layer, x, int8)
                first, y = bias.storage_offset() - whole.storage_offset(), self._adapted[2]
                return y if y is None or bias is whole else y[..., first : first + len(bias)]
        return None


def bare_layers(module: nn.Module, layers: dict[nn.Module, list[adapt.Layer]]) -> Iterator[adapt.Layer]:
    """Of the layers by owner, those that this module passes to `F.linear` itself."""
    yield from (layer for layer in layers.get(module, ()) if layer.attribute != "weight")
    if isinstance(module, nn.MultiheadAttention):
        yield from layers.get(module.out_proj, ())
