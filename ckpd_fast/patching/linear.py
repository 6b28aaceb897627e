"""Linear layers in int8: which can be, and what they then call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import adapt, ops
from ckpd_fast.ops.adapter import Start
from ckpd_fast.ops.int8 import release
from ckpd_fast.ops.tracing import needs_plain_pytorch
from ckpd_fast.patching import forwards

_SUFFIX = "_int8"


class Int8:
    """Applies a layer's weight in int8. It holds the mean and the spread of the layer's input, each (d_in,).

    It is a plain attribute, `weight_int8`, and no module: `state_dict`, DDP and PEFT's patterns do not see it.
    """

    when: forwards.When = None
    exact_first = _has_trained = False
    fewest_rows = 0
    """With fewer, reading the weight is all the work, and the exact product is as fast."""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        with torch.inference_mode(False):
            self.mean, self.std = (t.detach().to("cpu", torch.float32, copy=True) for t in (mean, std))

    def takes(self, x: Tensor) -> bool:
        plain = x.is_cpu and not x.is_nested and x.layout == torch.strided and x.is_floating_point() and x.ndim > 0
        # An export gets the stock product, and no condition on its sizes.
        active = (self.when is None or self.when()) and not needs_plain_pytorch("auto")
        return active and plain and x.numel() >= self.fewest_rows * x.shape[-1]

    def trains(self, weight: Tensor, module: nn.Module) -> bool:
        """Reentrant checkpointing runs a training pass without gradients, which has to match the one that follows."""
        if not weight.requires_grad:
            return False
        if torch.is_grad_enabled() and module.training and not torch.compiler.is_compiling():
            self._has_trained = True
        return torch.is_grad_enabled() or (module.training and self._has_trained)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        b: Tensor | None = None,
        a: Tensor | None = None,
        start: Start = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        if self.takes(x):
            return self.product(x, weight, bias, b, a, start, keep)
        if b is None or a is None:
            return F.linear(x, weight, bias)
        return ops.adapter_linear(x, weight, b, a, bias, start=start)

    def product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, b: Any, a: Any, start: Start, keep: Any
    ) -> Tensor:
        return ops.int8_linear(
            x, weight, bias, b, a, mean=self.mean, std=self.std, start=start, keep=keep, exact_first=self.exact_first
        )


def int8_of(layer: adapt.Layer) -> Int8 | None:
    return getattr(layer.owner, layer.attribute + _SUFFIX, None)


def attach(layer: adapt.Layer, int8: Int8) -> None:
    """A bare weight also needs its module's calls routed, which `routing` does."""
    vars(layer.owner)[layer.attribute + _SUFFIX] = int8
    if layer.attribute == "weight":
        forwards.replace(layer.owner, _forward, int8.when)


def detach(layer: adapt.Layer) -> None:
    if int8_of(layer) is not None:
        delattr(layer.owner, layer.attribute + _SUFFIX)
        if layer.attribute == "weight":
            forwards.restore(layer.owner)
        if is_plain(layer.owner._parameters.get(layer.attribute)):
            release(layer.parameter)


def is_plain(weight: Any) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and not weight.is_meta
        and weight.layout == torch.strided
    )


def obstacle(layer: adapt.Layer) -> str | None:
    """Why this layer's product cannot be replaced; None if it can."""
    weight = layer.owner._parameters.get(layer.attribute)
    if layer.convolves:
        return "it is a convolution"
    if not is_plain(weight) or not layer.parameter.numel():
        return "its weight is quantized, sharded, offloaded or computed"
    if layer.attribute == "weight" and not adapt.has_plain_forward(layer.owner):
        return "its class has a forward of its own"
    return "something else has replaced its forward" if forwards.is_taken(layer.owner) else None


def matrix_of(module: nn.Module) -> Tensor | None:
    """W as (d_out, d_in), if calling the module now comes to x Wᵀ + bias with a plain W that is not being trained."""
    weight: Any = module._parameters.get("weight")
    if type(module).forward.__module__.startswith("ckpd_fast") or not is_plain(weight):
        return None
    if weight.requires_grad and ((int8 := getattr(module, "weight_int8", None)) is None or int8.trains(weight, module)):
        return None
    return weight if isinstance(module, nn.Linear) else weight.T


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    # A module with one of our adapters finds `weight_int8` itself.
    if (
        len(args) == 1
        and not kwargs
        and module.weight_int8.takes(args[0])
        and (weight := matrix_of(module)) is not None
    ):
        return module.weight_int8.product(args[0], weight, module.bias, None, None, None, None)
    return forwards.stock(module, *args, **kwargs)
