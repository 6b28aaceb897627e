"""From an adapted model to PEFT's files."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import files, runtime
from ckpd_fast.adapt.formats import base_check, config, names
from ckpd_fast.adapt.formats.folder import Contents, write
from ckpd_fast.adapt.formats.other_weights import OtherWeights
from ckpd_fast.adapt.injection.install import adapter_parameters, mark_saved
from ckpd_fast.adapt.injection.record import noted
from ckpd_fast.adapt.layers.adapter import Adapter, factors
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.fingerprint import fingerprint
from ckpd_fast.adapt.layers.new_weights import vocabulary, vocabulary_before_resizing
from ckpd_fast.adapt.layers.sharding import is_sharded, reshard, whole
from ckpd_fast.adapt.layers.subclass import adapters_in, base_parameters
from ckpd_fast.ops.adapter import joined


def save_adapter(model: nn.Module, folder: files.PathLike) -> None:
    """Write what training has changed, as a LoRA on the weights from before training.

    `load_adapter`, `PeftModel.from_pretrained` and the `AutoPeftModel` classes all read it. The change BA − B₀A₀ has
    twice the adapters' rank, unless B started at zero. Every other weight that has changed since `inject` goes with
    it, and so do heads and tokens that the base checkpoint lacks. Under FSDP2 every rank calls this.

    Example:
        >>> import os, tempfile
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16)), torch.randn(32, 8)
        >>> ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, top_k=1), freeze=True)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ckpd.save_adapter(model, folder)
        ...     sorted(os.listdir(folder))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    with names.unwrapped(model) as plain:
        contents = contents_of(plain)
    if is_sharded(model):
        runtime.on_leader(lambda: write(Path(folder), contents))
    else:
        write(Path(folder), contents)
    mark_saved(model)


def contents_of(model: nn.Module, to_train: bool = False) -> Contents:
    """What the folder holds. `to_train` keeps the half of the LoRA that is zero until A has moved."""
    if not (injected := adapters_in(model)):
        raise ValueError("model: it has no adapters; save them before merge, or inject the plan that merge returned")
    reshard(model)
    # Inside `disabled`, the heads hold their original values.
    hidden = [(tensor, before) for tensor, before in noted(model) if before.hidden]
    try:
        for _, before in hidden:
            before.show()
        return _contents(model, injected, to_train)
    finally:
        for tensor, before in hidden:
            before.hide(tensor)


def _contents(model: nn.Module, injected: list[tuple[Layer, Adapter]], to_train: bool) -> Contents:
    _refuse_diverged(model, injected)
    settings = config.describe(model)
    heads = config.HEADS.get(settings["task_type"], ())
    others = OtherWeights(model, injected, heads)
    # PEFT cannot give a LoRA to a head that it saves whole.
    in_lora = [(layer, adapter) for layer, adapter in injected if not names.is_inside(layer.owner_name, heads)]
    changes = {layer.name: _change(adapter, to_train) for layer, adapter in in_lora}
    rank = max((len(a) for _, a in changes.values()), default=1)
    targets = _targets(model, changes, heads)
    layers = [layer for group in targets.values() for layer in group]

    tensors = {name: x for layer in layers for name, x in _factors(layer, rank, changes.get(layer.name)).items()}
    if others.added_biases:
        for layer in layers:
            zeros = torch.zeros(len(tensors[names.factor_names(layer)[0]]))
            tensors[f"{layer.name}.lora_B.bias"] = others.added_biases.get(layer.name, zeros)
    tensors |= others.whole | {f"{name}.{names.TOKEN_ROWS}": rows for name, (_, rows) in others.tokens.items()}
    wrappers = dict.fromkeys((layer.owner_name for layer in layers), names.LORA_WRAPPER)
    wrappers |= dict.fromkeys(others.token_tables, names.TOKEN_WRAPPER)

    modules = [name for name, _ in model.named_modules()]
    ambiguous = any(name.endswith(f".{target}") for target in targets for name in modules)
    settings |= {
        "r": rank,
        "lora_alpha": rank,
        # A text is a regular expression, which must match the whole name.
        "target_modules": "|".join(map(re.escape, targets)) if ambiguous else list(targets),
        "fan_in_fan_out": any(layer.transposed and not layer.embeds for layer in layers),
    }
    optional = {
        "modules_to_save": _whole_modules(model, others.whole, wrappers, heads),
        "trainable_token_indices": {name: tokens for name, (tokens, _) in others.tokens.items()},
        "lora_bias": bool(others.added_biases),
    }
    # Left out when unused, since earlier versions of PEFT refuse settings that they do not know.
    settings |= {key: value for key, value in optional.items() if value}

    adapted = {id(layer.parameter) for layer, _ in injected}
    notes: dict[str, Any] = {
        "sketches": {
            layer.name: (adapter.origin[2] if adapter.origin else fingerprint(layer.weight))[
                : base_check.SKETCH
            ].tolist()
            for layer, adapter in in_lora
            if layer.packed or not layer.quantised
        },
        "samples": base_check.samples(model, others.parameters | others.tables | adapted),
        "trained": sorted(others.trained),
        "vocabulary": vocabulary(model) if vocabulary_before_resizing(model) else None,
        "packed": any(layer.packed for layer, _ in injected),
    }
    return Contents(settings, {names.to_key(name, wrappers): x for name, x in tensors.items()}, notes)


def _refuse_diverged(model: nn.Module, injected: list[tuple[Layer, Adapter]]) -> None:
    owners = {
        id(p): f"the adapter of layer {layer.name!r}" for layer, adapter in injected for p in adapter.parameters()
    }
    trained = set(map(id, adapter_parameters(model)))
    for name, parameter in model.named_parameters():
        if parameter.is_meta and id(parameter) in trained:
            raise ValueError(f"model: {name!r} is offloaded; save the adapter first, and offload afterwards")
        if id(parameter) in trained and not whole(parameter).isfinite().all():
            raise ValueError(f"model: {owners.get(id(parameter), repr(name))} has diverged to NaN or infinite values")


def _change(adapter: Adapter, to_train: bool) -> tuple[Tensor, Tensor]:
    """BA − B₀A₀ as one product, of the least rank that is plain to see."""
    b, a, start = factors(adapter.tensors())
    if adapter.origin and not to_train:
        start = adapter.origin[0].to(b), adapter.origin[1].to(a)
    if start and (not start[0].any() or (torch.equal(a, start[1]) and not to_train)):
        return b - start[0], a
    return joined(b, a, start)


def _targets(model: nn.Module, adapted: Collection[str], heads: Collection[str]) -> dict[str, list[Layer]]:
    """The modules that get a LoRA. PEFT needs one, even if only a head was adapted."""
    possible = {name: group for name, group in names.lora_targets(model).items() if not names.is_inside(name, heads)}
    if missing := set(adapted) - {layer.name for group in possible.values() for layer in group}:
        raise ValueError(
            f"model: PEFT has no LoRA layer for {listing(sorted(missing))}; keep the plan that merge returns"
        )
    targets = {name: group for name, group in possible.items() if any(layer.name in adapted for layer in group)}
    return targets or dict([next(item for item in possible.items() if not item[1][0].embeds)])


def _factors(layer: Layer, rank: int, change: tuple[Tensor, Tensor] | None) -> dict[str, Tensor]:
    """Padded with zeros to the one rank that the folder states."""
    b, a = change or (torch.zeros(layer.shape[0], 0), torch.zeros(0, layer.shape[1]))
    b, a = F.pad(b, (0, rank - len(a))), F.pad(a, (0, 0, 0, rank - len(a)))
    if layer.convolves:
        b, a = b[..., None, None], a.unflatten(1, layer.parameter.shape[1:])
    return dict(zip(names.factor_names(layer), (b, a), strict=True))


def _whole_modules(
    model: nn.Module, whole: Mapping[str, Tensor], wrapped: Collection[str], heads: Collection[str]
) -> list[str]:
    """`modules_to_save`, which PEFT would go on training. It loads any other whole tensor by its name alone."""
    modules = dict(model.named_modules())
    holders = Counter(map(id, base_parameters(model, aliases=True).values()))
    found: list[str] = []
    for name in dict.fromkeys(key.rpartition(".")[0] for key in whole):
        module = modules.get(name)
        if not name or module is None or isinstance(module, nn.ParameterList | nn.ParameterDict):
            continue
        complete = all(f"{name}.{key}" in whole for key in module.state_dict())
        # PEFT would untie a tied weight, and would take other modules whose names end alike.
        alone = all(holders[id(parameter)] == 1 for parameter in module.parameters())
        alone &= sum(names.ends_in(other, [name]) for other in modules) == 1
        free = not names.is_inside(name, [*wrapped, *heads, *found]) and not any(
            names.is_inside(w, [name]) for w in wrapped
        )
        if complete and alone and free:
            found.append(name)
    return [name for name in modules if names.ends_in(name, heads)] + found
