"""A few numbers of each base weight, by which `load_adapter` knows the checkpoint that a folder belongs to."""

import math
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.layers import bitsandbytes
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.sharding import is_shard, whole
from ckpd_fast.adapt.layers.subclass import base_parameters

SKETCH = 32
"""So many numbers of an adapted layer's fingerprint are kept."""
_SAMPLES = 6
# Wide enough for the same checkpoint in bfloat16.
_SAME_WEIGHT = 2e-2


def check_layer(folder: Path, notes: Mapping[str, Any], layer: Layer, fingerprint: Tensor) -> None:
    if (sketch := notes.get("sketches", {}).get(layer.name)) is None:
        return
    tolerance = bitsandbytes.SAME_WEIGHT if layer.packed or notes.get("packed") else _SAME_WEIGHT
    if not _close(fingerprint[:SKETCH].tolist(), sketch, tolerance):
        raise ValueError(
            f"{folder} was trained on another weight in layer {layer.name!r}; load the original checkpoint"
        )


def samples(model: nn.Module, left_out: Collection[int]) -> dict[str, list[float]]:
    """Each parameter's size and a few of its values, the last one included. `left_out` are ids of parameters."""
    found = {}
    for name, parameter in base_parameters(model).items():
        plain = type(parameter) is nn.Parameter or is_shard(parameter)
        readable = plain and parameter.is_floating_point() and not parameter.is_meta
        if readable and (size := parameter.numel()) and id(parameter) not in left_out:
            places = torch.arange(_SAMPLES, device=parameter.device) * (size - 1) // (_SAMPLES - 1)
            found[name] = [size, *(float(f"{value:.4g}") for value in whole(parameter).take(places).tolist())]
    return found


def warn_of_other_weights(folder: Path, notes: Mapping[str, Any], model: nn.Module) -> None:
    if not (expected := notes.get("samples")):
        return
    others = [
        name
        for name, (size, *values) in samples(model, ()).items()
        if name in expected and not (size == expected[name][0] and _close(values, expected[name][1:], _SAME_WEIGHT))
    ]
    if others:
        warnings.warn(
            f"load_adapter: {folder} was trained beside other values of {listing(others, 4)}, and does not hold them, "
            "so the outputs will differ. Load those weights too; inject(..., train=[...]) saves them with an adapter",
            stacklevel=3,
        )


def _close(found: list[float], expected: list[float], tolerance: float) -> bool:
    # The constant is the smallest step of float16.
    return len(found) == len(expected) and math.dist(found, expected) <= tolerance * math.hypot(*expected) + 1e-7
