"""Tell which of a model's weights its base checkpoint lacks, from the traces that their libraries leave."""

import re
from typing import Any

from torch import nn

from ckpd_fast.adapt.layers.bitsandbytes import bits_of
from ckpd_fast.adapt.layers.find import find_layers
from ckpd_fast.adapt.layers.subclass import base_parameters


def token_tables(model: Any) -> dict[str, nn.Module]:
    """The modules with a row for each token, by name: the input table, those tied to it, and the output layer."""
    try:
        first, last = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return {}
    if not isinstance(first, nn.Embedding) or (table := first._parameters.get("weight")) is None:
        return {}
    tables: dict[str, nn.Module] = {name: module for name, module in model.named_modules() if module is first}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if weight is table or (module is last and weight is not None and len(weight) == len(table)):
            tables[name] = module
    return tables


def vocabulary(model: nn.Module) -> int | None:
    tables = token_tables(model)
    return len(next(iter(tables.values()))._parameters["weight"]) if tables else None  # type: ignore[arg-type]


def vocabulary_before_resizing(model: Any) -> int | None:
    """The checkpoint's number of tokens, if the model now has another. Nothing is downloaded."""
    if not getattr(model, "name_or_path", None) or not token_tables(model):
        return None
    revision = getattr(model.config, "_commit_hash", None) or "main"
    try:
        stored = type(model.config).from_pretrained(model.name_or_path, local_files_only=True, revision=revision)
    except (OSError, ValueError):
        return None
    before, now = (getattr(config.get_text_config(), "vocab_size", None) for config in (stored, model.config))
    return None if before == now else before


def new_tokens(model: nn.Module) -> list[int]:
    """Those that `resize_token_embeddings` added."""
    before = vocabulary_before_resizing(model)
    return [] if before is None else list(range(before, vocabulary(model) or 0))


def lacking(model: nn.Module) -> list[str]:
    """The parameters that loading the base checkpoint again may not bring back. New tokens are not among them."""
    if (unloaded := _unloaded(model)) is not None:
        return unloaded
    return _outside_backbone(model) if _has_task_head(model) else _timm_head(model) + fresh_head(model)


def new_heads(model: Any) -> list[str]:
    """Those of `lacking` that are surely new, and follow the backbone."""
    if (unloaded := _unloaded(model)) is not None:
        return [name for name in _outside_backbone(model) if name in unloaded]
    if _has_task_head(model):
        # A copy of a model has lost its marks, but still says which class its checkpoint was saved from.
        saved_from = model.config.architectures
        return _outside_backbone(model) if saved_from and type(model).__name__ not in saved_from else []
    return _timm_head(model)


def fresh_head(model: nn.Module) -> list[str]:
    """The last linear layers, if they are still as PyTorch initialised them and most of the model is not.

    That is uniform in ±1/√d_in. Training and other initialisations soon cross that bound, or stay well inside it.
    """
    parameters, names = base_parameters(model), list[str]()
    for name, layer in reversed(find_layers(model, convolutions=True).items()):
        stored = layer.owner._parameters.get(layer.attribute)
        if stored is None or not stored.is_floating_point() or stored.is_meta or layer.quantised or not stored.numel():
            break
        if not 0.9 < float(layer.weight.abs().max()) * layer.shape[1] ** 0.5 < 1.01:
            # The rest of a numbered block, such as `blocks.11.`, is no head.
            if block := re.match(r".*\.\d+\.(?=.*\D$)", name):
                names = [key for key in names if not key.startswith(block[0])]
            break
        names += [key for key in (f"{name}.weight", f"{name}.bias") if key in parameters]
    fresh = sum(parameters[name].numel() for name in names)
    return names if 2 * fresh < sum(parameter.numel() for parameter in parameters.values()) else []


def _unloaded(model: nn.Module) -> list[str] | None:
    """`from_pretrained` marks each parameter that it reads. None unless most of the model bears that mark."""
    if not any(getattr(parameter, "_is_hf_initialized", False) for parameter in model.parameters()):
        return None
    resized = list(token_tables(model).values())[1:] if vocabulary_before_resizing(model) else []
    # Resizing makes a new output layer, whose old rows are the checkpoint's all the same.
    passed = {id(p) for module in resized for p in module.parameters(recurse=False)}
    packed = {id(module.weight) for module in model.modules() if bits_of(type(module))}
    marked, unmarked = 0, {}
    for name, parameter in base_parameters(model).items():
        if id(parameter) in packed or getattr(parameter, "_is_hf_initialized", False):
            marked += parameter.numel()
        elif id(parameter) not in passed and not parameter.is_meta:
            unmarked[name] = parameter.numel()
    return list(unmarked) if marked > sum(unmarked.values()) else None


def _has_task_head(model: nn.Module) -> bool:
    named = type(model).__name__.endswith(("Classification", "QuestionAnswering", "MultipleChoice"))
    return named and hasattr(model, "base_model_prefix")


def _outside_backbone(model: Any) -> list[str]:
    """The model is one of transformers', or has some inside it."""
    bodies = [module.base_model for module in model.modules() if hasattr(type(module), "base_model_prefix")]
    inside = {id(parameter) for body in bodies for parameter in body.parameters()}
    return [name for name, parameter in base_parameters(model).items() if bodies and id(parameter) not in inside]


def _timm_head(model: Any) -> list[str]:
    """Its classifier, if that has another number of classes than the pretrained one."""
    described = getattr(model, "pretrained_cfg", None) or {}
    if not (heads := described.get("classifier")) or described.get("num_classes") == model.num_classes:
        return []
    prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    return [name for name in base_parameters(model) if name.startswith(prefixes)]
