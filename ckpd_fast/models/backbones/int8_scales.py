"""A backbone's int8 scales: the mean and spread of each linear layer's input, measured once and stored with it."""

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import adapt, ops, runtime
from ckpd_fast.ops.adapter import Start

_KEY = "int8/"
# Two numbers a channel need few rows.
_TOKENS, _FEWEST_IMAGES = 1024, 8


class _Switched(adapt.Int8):
    """Training and scoring have a precision each, so the same layer serves in int8 and exactly."""

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        b: Tensor | None = None,
        a: Tensor | None = None,
        start: Start = None,
    ) -> Tensor:
        if runtime.int8_enabled():
            return super().forward(x, weight, bias, b, a, start)
        return (
            F.linear(x, weight, bias)
            if b is None or a is None
            else ops.adapter_linear(x, weight, b, a, bias, start=start)
        )


def _layers(backbone: nn.Module) -> dict[str, nn.Module]:
    """The modules that hold scales. Those of a bare projection are of its attention module's input."""
    bare = [layer for layer in adapt.find_layers(backbone).values() if layer.attribute == "in_proj_weight"]
    return adapt.int8_layers(backbone) | {layer.owner_name: layer.owner for layer in bare if layer.bias is not None}


def present(backbone: nn.Module) -> bool:
    return any(isinstance(module, _Switched) for module in backbone.modules())


def attach(backbone: nn.Module, scales: Mapping[str, Tensor]) -> None:
    """`scales` holds (2, d_in) by layer name."""
    for name, (mean, std) in scales.items():
        adapt.set_int8(backbone.get_submodule(name), _Switched(mean.to(backbone.device), std.to(backbone.device)))


def measure(backbone: Any, source: adapt.Statistics | Tensor) -> dict[str, Tensor]:
    layers = _layers(backbone)
    if isinstance(source, adapt.Statistics):
        known = {module: name for name in source.mean if (module := name.removesuffix(".in_proj")) in layers}
        return {
            module: torch.stack([source.mean[name], source.variance[name].sqrt()]) for module, name in known.items()
        }
    scales = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        std, mean = torch.std_mean(inputs[0].flatten(0, -2), 0, correction=0)
        scales[name] = torch.stack([mean, std])

    count = min(len(source), max(_FEWEST_IMAGES, _TOKENS // backbone.grid**2), 32)
    images = source[torch.arange(count) * len(source) // count].to(backbone.device)
    hooks = [layer.register_forward_pre_hook(partial(record, name)) for name, layer in layers.items()]
    try:
        with torch.inference_mode(False), torch.no_grad(), runtime.autocast("fp32", backbone.device):
            if layers:
                backbone(images / 255 if images.dtype == torch.uint8 else images)
    finally:
        for hook in hooks:
            hook.remove()
    return scales


def _key(backbone: Any, prefix: str, layer: str) -> str:
    return prefix + _KEY + backbone.input_name(layer).replace(".", "/")


def stored(backbone: nn.Module, prefix: str) -> dict[str, Tensor]:
    return {
        _key(backbone, prefix, name.rpartition(".")[0]): torch.stack([module.mean, module.std])
        for name, module in backbone.named_modules()
        if isinstance(module, _Switched)
    }


def restore(backbone: nn.Module, state: MutableMapping[str, Tensor], prefix: str) -> None:
    """Attach the scales in `state`, and take them out of it. Models of earlier releases have none."""
    found = {key: state.pop(key) for key in list(state) if key.startswith(prefix + _KEY)}
    keys = {name: _key(backbone, prefix, name) for name in (_layers(backbone) if found else ())}
    attach(backbone, {name: found[key] for name, key in keys.items() if key in found})
