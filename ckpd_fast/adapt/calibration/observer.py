"""Watch a forward pass for products with the weights of chosen layers.

Module hooks would miss every weight that its module does not apply itself: `nn.MultiheadAttention`'s projections, and
any parent that reads `child.weight`. A torch function mode sees them all, and leaves nothing on the model.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ckpd_fast import ops
from ckpd_fast.adapt.calibration.rounded import ran_in_int8
from ckpd_fast.adapt.calibration.sums import Sums, version_of
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.sharding import is_shard
from ckpd_fast.ops.gemm import linear

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__, torch.mv, Tensor.mv)
_ADDMMS = (torch.addmm, Tensor.addmm)
_PRODUCTS = {
    *("matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "einsum", "tensordot", "inner"),
    *("conv1d", "conv2d", "linalg_multi_dot", "linalg_matmul"),
}
_ATTENTION = inspect.signature(F.multi_head_attention_forward)

_Apply = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""How a layer computes its output from its input, weight and bias."""


def _linear_operands(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    return input, weight, bias


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class Observer(TorchFunctionMode):
    def __init__(self, layers: Mapping[str, Layer], sums: Sums) -> None:
        super().__init__()
        self._layers, self._sharded = layers, any(is_shard(layer.parameter) for layer in layers.values())
        self._find_weights()
        self._sums = sums
        self._in_parts: dict[str, tuple[weakref.ref[Tensor], int, set[int]]] = {}
        self.unfollowed: dict[str, str] = {}
        """Why the statistics of a layer are incomplete."""

    def _find_weights(self) -> None:
        """A sharded model has a layer's weight only while its block runs, each time at another address."""
        layers = {name: layer for name, layer in self._layers.items() if not is_shard(layer.parameter)}
        self._weights = {name: layer.weight for name, layer in layers.items()}
        self._names = {layer.parameter.data_ptr(): name for name, layer in layers.items()}
        self._kernels = {id(layer.parameter): name for name, layer in layers.items() if layer.convolves}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, multiplies = kwargs or {}, getattr(func, "__name__", "").strip("_") in _PRODUCTS
        if self._sharded and (multiplies or func in (F.linear, F.multi_head_attention_forward)):
            self._find_weights()
        if func is F.linear:
            return self._linear(*_linear_operands(*args, **kwargs))
        if func is ops.int8_linear:
            x, weight, bias, b, a = args
            return self._linear(x, weight, bias, apply=partial(func, b=b, a=a, **kwargs))
        if func is F.conv2d and (y := self._convolution(*args, **kwargs)) is not None:
            return y
        if func is F.multi_head_attention_forward:
            return self._attention(_ATTENTION.bind(*args, **kwargs).arguments)
        if not kwargs and (func in _MATMULS or func in _ADDMMS):
            *bias, left, right = args
            if right.ndim == 2 and self._name_of(right.T) is not None and all(b.ndim <= 1 for b in bias):
                return self._linear(left, right.T, *bias)
            if left.ndim == 2 and self._name_of(left) is not None and not bias:
                return self._linear(right, left) if right.ndim == 1 else self._linear(right.mT, left).mT.contiguous()
        if multiplies:
            for operand in tree_leaves((args, kwargs)):
                plain = type(operand) in (Tensor, torch.nn.Parameter) and operand.layout == torch.strided
                if plain and not operand.is_nested and (name := self._names.get(operand.data_ptr())) is not None:
                    self.unfollowed[name] = (
                        f"its weight is used in {func.__name__} in a way that calibration cannot follow"
                    )
        return func(*args, **kwargs)

    def _name_of(self, weight: Tensor | None) -> str | None:
        """The layer whose W this is, whole or as a range of its rows."""
        if weight is None or type(weight) not in (Tensor, torch.nn.Parameter) or weight.layout != torch.strided:
            return None
        name = self._names.get(weight.data_ptr())
        if name is None and weight._base is not None:
            name = self._names.get(weight._base.data_ptr())
        if name is None:
            return None
        whole = self._weights[name]
        return name if weight.stride() == whole.stride() and weight.shape[1:] == whole.shape[1:] else None

    def _linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        sequence_first: bool = False,
        apply: _Apply = linear,
    ) -> Tensor:
        name = self._name_of(weight)
        if name is None and (other := self._name_of(weight.T) if weight.ndim == 2 else None) is not None:
            self.unfollowed[other] = "its weight is also applied transposed, which calibration cannot follow"
        if name is None or x.numel() == 0:
            return apply(x, weight, bias)
        return self._product(name, x, weight, bias, sequence_first, apply)

    def _convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        """A convolution is a linear layer on its patches. None for one that is not watched."""
        if (name := self._kernels.get(id(weight))) is None or groups != 1 or input.ndim != 4:
            return None
        spans = [gap * (side - 1) for gap, side in zip(_pair(dilation), weight.shape[2:], strict=True)]
        if padding == "same":
            input = F.pad(input, [part for span in reversed(spans) for part in (span // 2, span - span // 2)])
        padding = _pair(0 if isinstance(padding, str) else padding)
        height = (input.shape[2] + 2 * padding[0] - spans[0] - 1) // _pair(stride)[0] + 1
        patches = F.unfold(input, weight.shape[2:], dilation, padding, stride).mT.contiguous()
        return self._product(name, patches, self._weights[name], bias, False).mT.unflatten(2, (height, -1)).contiguous()

    def _repeats(self, name: str, x: Tensor, weight: Tensor) -> bool:
        """Whether other rows of this fused weight, such as its q, have just been applied to the same input."""
        if weight.shape == self._weights[name].shape:
            return False
        earlier, version, parts = self._in_parts.get(name, (None, 0, set()))
        if earlier is None or earlier() is not x or version != version_of(x) or weight.data_ptr() in parts:
            self._in_parts[name] = weakref.ref(x), version_of(x), {weight.data_ptr()}
            return False
        parts.add(weight.data_ptr())
        return True

    def _product(
        self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None, sequence_first: bool, apply: _Apply = linear
    ) -> Tensor:
        whole = self._weights[name]
        if self._repeats(name, x, weight):
            return apply(x, weight, bias)
        if not self._sums.takes_cross(whole):
            y = apply(x, weight, bias)
            self._sums.add_input(name, x, y.dtype, sequence_first)
            return y
        # The bias goes on afterwards: subtracting it from the output would cancel the digits of a small product.
        y = apply(x, weight, None)
        rounded = apply is not linear and ran_in_int8()
        self._sums.add_product(name, x, y if weight.shape == whole.shape else linear(x, whole), sequence_first, rounded)
        return y if bias is None else y.add_(bias)

    def _attention(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Attention is opaque to a mode, so it runs with an identity for its output projection, which follows here."""
        weight, bias = arguments["out_proj_weight"], arguments["out_proj_bias"]
        projected = self._name_of(weight) is not None
        if projected:
            identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
            arguments |= {"out_proj_weight": identity, "out_proj_bias": None}
        y, attention = F.multi_head_attention_forward(**arguments)
        inputs = [arguments[role] for role in ("query", "key", "value")]
        if arguments.get("use_separate_proj_weight"):
            for x, role in zip(inputs, "qkv", strict=True):
                self._record(x, arguments[f"{role}_proj_weight"], y.dtype)
        else:
            for x in {id(x): x for x in inputs}.values():
                self._record(x, arguments["in_proj_weight"], y.dtype)
        return self._linear(y, weight, bias, sequence_first=True) if projected else y, attention

    def _record(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> None:
        if (name := self._name_of(weight)) is None:
            return
        if self._sums.takes_cross(weight):
            self._linear(x, weight, sequence_first=True)
        else:
            self._sums.add_input(name, x, dtype, sequence_first=True)
