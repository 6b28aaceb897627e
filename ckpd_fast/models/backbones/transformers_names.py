"""transformers renames its modules between versions. We store the names of its published checkpoints, which stay."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ATTENTION = [
    (r"\.attention\.q_proj\b", ".attention.attention.query"),
    (r"\.attention\.k_proj\b", ".attention.attention.key"),
    (r"\.attention\.v_proj\b", ".attention.attention.value"),
    (r"\.attention\.o_proj\b", ".attention.output.dense"),
    (r"\bnet\.layers\.", "net.encoder.layer."),
]
_VIT = [*_ATTENTION, (r"\.mlp\.fc1\b", ".intermediate.dense"), (r"\.mlp\.fc2\b", ".output.dense")]
_DINOV2 = [*_ATTENTION, (r"\.mlp\.down_proj\b", ".mlp.weights_out")]
_SWIN = [
    (r"\.attention\.relative_position_bias\.", ".attention.self."),
    *((pattern, published.replace(".attention.attention", ".attention.self")) for pattern, published in _VIT),
]
_TOWER = [(r"\bnet\.(?!vision_model\.)", "net.vision_model.")]
_RULES = {"vit": _VIT, "deit": _VIT, "dinov2": _DINOV2, "dinov2_with_registers": _DINOV2, "swin": _SWIN}
_RULES |= {"dinov3_vit": [(r"\bnet\.model\.layer\.", "net.layer.")]}
_RULES |= {"clip_vision_model": _TOWER, "siglip_vision_model": _TOWER}
# Some versions keep this among the weights, though it follows from the architecture.
_DERIVED = ".relative_position_index"
# A gated MLP's input layer is published whole, and later versions hold it as two halves.
_WHOLE, _HALVES = ".mlp.weights_in.", (".mlp.gate_proj.", ".mlp.up_proj.")


def published_name(name: str, model_type: str) -> str:
    """For a name, from any version, under a module `net`."""
    if re.match(r"(backbone\.)?net\.", name):
        for pattern, published in _RULES.get(model_type, []):
            name = re.sub(pattern, published, name)
    return name


def published_input(layer: str, model_type: str) -> str:
    """The published layer that reads the same input as this one."""
    name = published_name(layer, model_type) + "."
    return name.replace(_HALVES[0], _WHOLE).replace(_HALVES[1], _WHOLE).removesuffix(".")


def leading_tokens(config: Mapping[str, Any]) -> int:
    """How many tokens a model with this config puts before the patches."""
    kind = config["model_type"]
    registers = config["num_register_tokens"] if kind in ("dinov2_with_registers", "dinov3_vit") else 0
    return {"deit": 2, "siglip_vision_model": 0}.get(kind, 1) + registers


def published_weights(weights: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    named = {published_name(name, model_type): tensor for name, tensor in weights.items() if _DERIVED not in name}
    for name in [name for name in named if _HALVES[0] in name and name.startswith("backbone.")]:
        halves = [named.pop(name.replace(_HALVES[0], half)) for half in _HALVES]
        named[name.replace(_HALVES[0], _WHOLE)] = torch.cat(halves)
    return named


def own_weights(stored: Mapping[str, Tensor], like: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """`stored`, which has the names of any version, under those of `like`. A name that fits none is left as it is."""
    named, own = published_weights(stored, model_type), {published_name(name, model_type): name for name in like}
    for name in [name for name in named if _WHOLE in name and name not in own]:
        named |= {
            name.replace(_WHOLE, half): part for half, part in zip(_HALVES, named.pop(name).chunk(2), strict=True)
        }
    derived = {name: tensor for name, tensor in like.items() if _DERIVED in name}
    return derived | {own.get(name, name): tensor for name, tensor in named.items()}
