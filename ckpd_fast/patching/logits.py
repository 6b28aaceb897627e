"""An output layer in int8, whose logits are computed only if something other than the cross-entropy reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ckpd_fast.ops import int8, int8_linear
from ckpd_fast.ops.adapter import Start, joined
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.tracing import is_eager
from ckpd_fast.patching.linear import Int8

_CROSS_ENTROPY = signature(F.cross_entropy)
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda"
_DESCRIBING = [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
_DESCRIBING += [getattr(Tensor, name).__get__ for name in _PROPERTIES]


class Head(Int8):
    """Rounding a row of softmax's gradient would lose its many small probabilities, so that product stays exact."""

    defers = False
    """Whether the model is about to take the cross-entropy of these logits."""

    def product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, b: Any, a: Any, start: Start, keep: Any
    ) -> Tensor:
        if not (torch.is_grad_enabled() and x.requires_grad) or weight.requires_grad or x.dtype == torch.float64:
            return super().product(x, weight, bias, b, a, start, keep)
        fixed = bias is None or not bias.requires_grad
        if b is None and fixed and is_eager(x, weight) and self.defers:
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
            call = _Call(self, weight, bias)
            return _Applied.apply(x, weight, lambda: Logits(call, x, dtype, lambda: call.logits(x, dtype)))
        y = _logits(self, x, weight, bias if fixed else None)
        y = y if bias is None or fixed else y + bias.to(y.dtype)
        if b is None:
            return y
        b, a = joined(b, a, start)
        return y + F.linear(F.linear(x if keep is None else x * keep, a.to(x.dtype)), b.to(x.dtype))


def expect_labels(head: Head, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A model's pre-hook. Without labels its caller wants the logits, and gets an ordinary tensor."""
    if not torch.compiler.is_compiling():
        head.defers = kwargs.get("labels") is not None


def _logits(head: Head, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not is_eager(x, weight):
        return F.linear(x, weight, bias)
    return _Applied.apply(x, weight, lambda: int8_linear(x, weight, bias, mean=head.mean, std=head.std))


class _Applied(torch.autograd.Function):
    """`compute()`, as a function of x whose derivative is W."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(weight)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grad.float(), ctx.saved_tensors[0].float().T), None, None


@dataclass
class _Call:
    """One call of the output layer, which its logits and all of their views share."""

    head: Head
    weight: Tensor
    bias: Tensor | None
    computed: bool = False
    """From then on they may have been changed in place."""

    def logits(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        self.computed = True
        return _logits(self.head, x, self.weight, self.bias).to(dtype)


class Logits(Tensor):
    """x Wᵀ + bias, not yet computed. Any use but a reshape of its rows or `F.cross_entropy` gets a plain tensor."""

    _call: _Call
    _x: Tensor
    _compute: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, call: _Call, x: Tensor, dtype: torch.dtype, compute: Callable[[], Tensor]) -> "Logits":
        self = Tensor._make_wrapper_subclass(cls, (*x.shape[:-1], len(call.weight)), dtype=dtype, device=x.device)
        self._call, self._x, self._compute = call, x, cache(compute)
        return self

    def _value(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            return self._compute()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(self := args[0], Logits) and not self._call.computed and torch.is_grad_enabled():
            if func is F.cross_entropy and (loss := self._cross_entropy(*args, **kwargs)) is not None:
                return loss
            if not kwargs and (x := self._rows_after(func, *args[1:])) is not None:
                dtype = torch.float32 if func is Tensor.float else self.dtype
                view = Logits(self._call, x, dtype, lambda: func(self._value(), *args[1:]))
                return _Applied.apply(x, self._call.weight, lambda: view)
        args, kwargs = tree_map_only(Logits, Logits._value, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that calls no torch function, such as a C++ extension."""
        args, kwargs = tree_map_only(Logits, lambda logits: logits._value().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _rows_after(self, func: Any, *args: Any) -> Tensor | None:
        """The rows of x whose logits `func` gives, if it leaves the classes as they are."""
        x = self._x
        if func in (Tensor.float, Tensor.contiguous) and not args:
            return x
        if func in (Tensor.view, Tensor.reshape, Tensor.flatten) and not any(isinstance(a, torch.dtype) for a in args):
            shape = func(torch.empty(self.shape, device="meta"), *args).shape
            return x.reshape(*shape[:-1], x.shape[-1]) if shape[-1:] == self.shape[-1:] else None
        if func is Tensor.__getitem__ and isinstance(index := args[0], tuple):
            slices = all(part is ... or isinstance(part, slice) for part in index)
            if slices and ((... not in index and len(index) < x.ndim) or index[-1] == slice(None)):
                return x[index]
        return None

    def _cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor | None:
        (bound := _CROSS_ENTROPY.bind(*args, **kwargs)).apply_defaults()
        given, call, labels = bound.arguments, self._call, bound.arguments["target"]
        plain = (
            all(given[name] is None for name in ("weight", "size_average", "reduce")) and not given["label_smoothing"]
        )
        rows = self.ndim == 2 and labels.dtype == torch.int64 and labels.shape == self.shape[:1]
        if not (plain and rows and given["reduction"] in ("mean", "sum", "none")):
            return None
        # Rows without a label, such as padding and prompts, cost nothing.
        counted = labels != given["ignore_index"]
        losses = int8.cross_entropy(
            self._x[counted], call.weight, call.bias, labels[counted], call.head.mean, call.head.std
        )
        if given["reduction"] == "none":
            losses = losses.new_zeros(len(labels)).masked_scatter(counted, losses)
        else:
            losses = losses.sum() if given["reduction"] == "sum" else losses.mean()
        return losses if torch.is_autocast_enabled("cpu") else losses.to(self.dtype)
