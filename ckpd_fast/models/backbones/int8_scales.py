"""A backbone's int8 scales: the mean and spread of each linear layer's input, measured once and stored with it."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import adapt, patching, runtime

_KEY = "int8/"
# Two numbers a channel need few rows.
_TOKENS, _FEWEST_IMAGES = 1024, 8
# Training and scoring have a precision each, so the same backbone serves in int8 and exactly. Scoring makes its own
# check, image by image, and a stored model has to round the same layers wherever it is loaded.
_OPTIONS: dict[str, Any] = {"when": runtime.int8_enabled, "tolerance": None}


def present(backbone: nn.Module) -> bool:
    return any(getattr(module, "weight_int8", None) is not None for module in backbone.modules())


def prepare(backbone: Any, source: adapt.Statistics | Tensor) -> None:
    if isinstance(source, adapt.Statistics):
        scales = {name: (mean, source.variance[name].sqrt()) for name, mean in source.mean.items()}
        patching.patch(backbone, scales=scales, **_OPTIONS)
        return
    count = min(len(source), max(_FEWEST_IMAGES, _TOKENS // backbone.grid**2), 32)
    images = source[torch.arange(count) * len(source) // count]
    with runtime.autocast("fp32", backbone.device):
        patching.patch(backbone, [images / 255 if images.dtype == torch.uint8 else images], **_OPTIONS)


def _keys(backbone: Any, prefix: str) -> dict[str, tuple[str, adapt.Layer]]:
    """By layer. A bare projection is stored under its attention module's name."""
    return {
        name: (prefix + _KEY + backbone.input_name(name.removesuffix(".in_proj")).replace(".", "/"), layer)
        for name, layer in adapt.find_layers(backbone).items()
    }


def stored(backbone: nn.Module, prefix: str) -> dict[str, Tensor]:
    """(2, d_in) for each layer."""
    found = {key: patching.int8_of(layer) for key, layer in _keys(backbone, prefix).values()}
    return {key: torch.stack([int8.mean, int8.std]) for key, int8 in found.items() if int8 is not None}


def restore(backbone: nn.Module, state: MutableMapping[str, Tensor], prefix: str) -> None:
    """Patch with the scales in `state`, and take them out of it. Models of earlier releases have none."""
    if found := {key: state.pop(key) for key in list(state) if key.startswith(prefix + _KEY)}:
        keys = _keys(backbone, prefix).items()
        scales = {name: (found[key][0], found[key][1]) for name, (key, _) in keys if key in found}
        patching.patch(backbone, scales=scales, **_OPTIONS)
