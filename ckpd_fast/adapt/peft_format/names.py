"""The names under which PEFT stores a model's tensors. It moves each module that it wraps one or two levels down."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from ckpd_fast.adapt._layers import Layer, find_layers

PREFIX = "base_model.model."
LORA_WRAPPER, TOKEN_WRAPPER = "base_layer", "token_adapter.base_layer"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(token_adapter\.base_layer|base_layer|modules_to_save(\.default)?)(?=\.)")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `DistributedDataParallel` and `torch.compile`."""
    inner = (
        model.module if isinstance(model, nn.parallel.DistributedDataParallel) else getattr(model, "_orig_mod", None)
    )
    return model if inner is None else unwrapped(inner)


def lora_targets(model: nn.Module) -> dict[str, list[Layer]]:
    """The modules that PEFT can give a LoRA, with their layers. Attention has two: its input and its output."""
    layers = find_layers(model, convolutions=True, embeddings=True)
    targets = {name: [layer] for name, layer in layers.items() if name and layer.attribute == "weight"}
    for layer in layers.values():
        if isinstance(layer.owner, nn.MultiheadAttention):
            output = f"{layer.owner_name}.out_proj".removeprefix(".")
            targets.pop(output, None)
            if layer.owner_name and layer.attribute == "in_proj_weight":
                targets[layer.owner_name] = [layer, layers[output]]
    return targets


def factor_names(layer: Layer) -> tuple[str, str]:
    """Those of B and A."""
    pattern = "{}.lora_embedding_{}" if layer.embeds else "{}.lora_{}.weight"
    return pattern.format(layer.owner_name, "B"), pattern.format(layer.owner_name, "A")


def to_key(name: str, wrappers: Mapping[str, str]) -> str:
    """PEFT's key for a tensor. `wrappers` says, for each wrapped module, under which child it now is."""
    parts, key = name.split("."), []
    for end, part in enumerate(parts[:-1], 1):
        key.append(part)
        # A wrapper's own tensors stay at its level.
        if (module := ".".join(parts[:end])) in wrappers and not parts[end].startswith(("lora_", "token_adapter")):
            key.append(wrappers[module])
    return PREFIX + ".".join([*key, parts[-1]])


def from_key(key: str) -> str:
    return _WRAPPERS.sub("", f".{key.removeprefix(PREFIX)}")[1:]


def module_of(name: str) -> str:
    """The module of the base model that a tensor of the file belongs to."""
    return re.sub(r"(\.(lora_|token_adapter).*|(^|\.)[^.]*)$", "", name, count=1)


def ends_in(name: str, endings: Iterable[str]) -> bool:
    """PEFT takes a listed name for every module whose name ends in it."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def is_inside(name: str, endings: Iterable[str]) -> bool:
    """Whether a tensor or module belongs to, or is, a module that `endings` list."""
    return any(f".{ending}." in f".{name}." for ending in endings)


def renaming(model: Any) -> Callable[[str], str]:
    """From a name in an earlier transformers to the one that the model has now."""
    if not hasattr(model, "base_model_prefix"):
        return lambda name: name
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    return lambda name: rename_source_key(name, renamings, [])[0]
