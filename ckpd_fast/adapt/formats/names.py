"""The names under which PEFT stores a model's tensors. It moves each module that it wraps one or two levels down."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from ckpd_fast.adapt.layers.arguments import check_type
from ckpd_fast.adapt.layers.find import WRAPPED, Layer, find_layers, plain_name

PREFIX = "base_model.model."
LORA_WRAPPER, TOKEN_WRAPPER = "base_layer", "token_adapter.base_layer"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(token_adapter\.base_layer|base_layer|modules_to_save(\.default)?)(?=\.)")


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """The model inside DDP. In the block, it and its parts are out of their wrappers, so that names are plain."""

    def inner(module: Any) -> Any:
        ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        child = next((module._modules[name] for name in (*WRAPPED, *["module"] * ddp) if name in module._modules), None)
        return module if child is None else inner(child)

    check_type("model", model, nn.Module)
    places = [(each, name, child) for each in model.modules() for name, child in each.named_children()]
    places = [place for place in places if inner(place[2]) is not place[2]]
    for parent, name, wrapper in places:
        parent._modules[name] = inner(wrapper)
    try:
        yield inner(model)
    finally:
        for parent, name, wrapper in places:
            if parent._modules[name] is inner(wrapper):
                parent._modules[name] = wrapper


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
    return plain_name(_WRAPPERS.sub("", f".{key.removeprefix(PREFIX)}")[1:])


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
    inner = [(name, each) for name, each in model.named_modules() if hasattr(type(each), "base_model_prefix")]
    if not inner:
        return lambda name: name
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    prefix = f"{inner[0][0]}.".removeprefix(".")
    renamings = [each for each in get_model_conversion_mapping(inner[0][1]) if isinstance(each, WeightRenaming)]
    return lambda name: prefix + rename_source_key(name.removeprefix(prefix), renamings, [])[0]
