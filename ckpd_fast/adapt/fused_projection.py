"""Int8 for the bare `in_proj_weight` that an attention module, such as open_clip's, passes to `F.linear` itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.subclass import INT8, through_adapter


class _FusedProjection(TorchFunctionMode):
    """The calls are known by their bias, since an adapted module makes its weight anew at each read.

    The module may apply q, k and v one by one to the same input. One product then serves all three.
    """

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self._layer = Layer("", attention, "in_proj_weight")
        self._input: Tensor | None = None
        self._parts: tuple[Tensor, ...] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        whole = self._layer.bias
        if func is F.linear and len(args) == 3 and args[2] is not None and whole is not None:
            x, _, bias = args
            if 0 <= (offset := bias.data_ptr() - whole.data_ptr()) < whole.nbytes:
                if x is not self._input:
                    self._input, self._parts = x, self._product(x).split(len(bias), -1)
                return self._parts[offset // bias.nbytes]
        return func(*args, **(kwargs or {}))

    def _product(self, x: Tensor) -> Tensor:
        layer = self._layer
        y = through_adapter(layer, x, int8 := layer.owner.get_submodule(INT8))
        return int8(x, layer.parameter, layer.bias) if y is None else y


def fused_projection(attention: nn.Module) -> AbstractContextManager[Any]:
    """Inside it, an attention module that `set_int8` gave a child applies `in_proj_weight` through that child."""
    rounds = INT8 in attention._modules and not torch.compiler.is_compiling()
    return _FusedProjection(attention) if rounds else nullcontext()
