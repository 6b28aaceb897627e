"""From PEFT's files to an adapted model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import files
from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.formats import base_check, checkpoints, config, names
from ckpd_fast.adapt.formats.folder import CONFIG, Contents, read
from ckpd_fast.adapt.formats.unpacking import Unpacking, fit_vocabulary
from ckpd_fast.adapt.injection.install import check_injectable, has_unsaved_training, install, make_adapters
from ckpd_fast.adapt.injection.record import carry, noted, record_of, replace, take_note, undone_on_error
from ckpd_fast.adapt.injection.removal import eject
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.find import Layer, look_up
from ckpd_fast.adapt.layers.fingerprint import fingerprint
from ckpd_fast.adapt.layers.sharding import refuse_sharded
from ckpd_fast.adapt.layers.subclass import adapters_in, base_tensors


def load_adapter(model: nn.Module, folder: files.PathLike, *, freeze: bool = False, dropout: float = 0.0) -> None:
    """Inject a folder from `save_adapter`, or a LoRA of PEFT's, into a model with the original weights.

    The folder's heads, biases and tokens are loaded too, and the model gets its numbers of tokens and classes. It can
    then be trained further, merged or ejected. It takes the place of the model's present adapters, unless those have
    training that was not saved. Nothing changes if it does not fit.

    Args:
        freeze: Stop the parameters that the folder does not train from training.
        dropout: As for `inject`. A folder's own `lora_dropout` is not applied.

    Example:
        >>> import copy, tempfile
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16)), torch.randn(32, 8)
        >>> original = copy.deepcopy(model)
        >>> ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, top_k=1), freeze=True)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ckpd.save_adapter(model, folder)
        ...     ckpd.load_adapter(original, folder)
        >>> torch.allclose(original(x), model(x), atol=1e-5)
        True
    """
    contents = read(folder := Path(folder))
    refuse_sharded(model, "call load_adapter before fully_shard")
    with names.unwrapped(model) as model, undone_on_error(model), torch.inference_mode(False), torch.no_grad():
        check_injectable(model, dropout)
        tables = _put_away(model)
        with files.damage_named(folder / CONFIG):
            config.check_understood(folder, contents.config)
            tensors, stored_names = _by_name(model, contents.tensors)
            contents = contents._replace(tensors=tensors)
            record_of(model).vocabulary = fit_vocabulary(model, contents, tables)
            take_note(model)
            plan = _apply(model, folder, contents, stored_names)
        install(model, make_adapters(look_up("folder", model, plan.selected), plan, dropout), freeze)
        checkpoints.watch(model)
        base_check.warn_of_other_weights(folder, contents.notes, model)


def _put_away(model: nn.Module) -> Any:
    """Eject the present adapters, if that loses nothing. Returns the token tables from before they were loaded."""
    if not adapters_in(model):
        return None
    if lasting := [tensor for tensor, before in noted(model) if before.original is None and before.has_changed(tensor)]:
        raise ValueError(
            f"model: it already has adapters, and {len(lasting)} of its own weights have changed beside them; "
            "load the adapter into the original model"
        )
    if has_unsaved_training(model):
        raise ValueError("model: it already has adapters, with unsaved training; call save_adapter or eject first")
    tables = record_of(model).vocabulary
    eject(model)
    return tables


def _by_name(model: nn.Module, stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors under the model's own names, and the name that each module has in the file."""
    modules, tensors, stored_names = dict(model.named_modules(remove_duplicate=False)), {}, {}
    renamed = None
    for key, tensor in stored.items():
        # With bias="all", PEFT also saves the biases of the unused originals of `modules_to_save`.
        if ".original_module." in key:
            continue
        name = names.from_key(key)
        if (module := names.module_of(name)) not in modules:
            renamed = renamed or names.renaming(model)
            name = renamed(name)
        tensors[name], stored_names[names.module_of(name)] = tensor, module
    return tensors, stored_names


def _apply(model: nn.Module, folder: Path, contents: Contents, stored_names: Mapping[str, str]) -> Plan:
    """Put all but the LoRA into the model, and return the LoRA as a plan."""
    layers, factors, scales = _take_factors(model, folder, contents, stored_names)
    magnitudes = _take(contents, layers, "lora_magnitude_vector", "use_dora")
    biases = _take(contents, layers, "lora_B.bias", "lora_bias")
    if contents.config.get("use_dora") and (
        plain := [n for n in layers if n not in magnitudes or not _scalable(layers[n])]
    ):
        raise ValueError(f"{folder} has use_dora, which load_adapter cannot apply to {listing(plain, 4)}")
    known = base_tensors(model)
    strange = [name for name in contents.tensors if name not in known and not name.endswith(names.TOKEN_ROWS)]
    if strange or not factors:
        raise ValueError(f"{folder} has weights that are no LoRA of a layer of this model: {listing(strange, 4)}")
    Unpacking(model, folder, contents).run(layers.values())

    start = {}
    for name, layer in look_up("folder", model, list(layers)).items():
        (b, a), weight = factors[name], layer.weight
        if (len(b), a.shape[1]) != weight.shape:
            shapes = f"{(len(b), a.shape[1])} in layer {name!r}, where the model has {tuple(weight.shape)}"
            raise ValueError(f"{folder} was trained on another weight, of shape {shapes}")
        base_check.check_layer(folder, contents.notes, layer, fingerprint(weight))
        if name in magnitudes:
            # DoRA scales each row of W + BA to its trained length, which gives a LoRA on a scaled W.
            lengths = (weight.to(b) + b @ a.to(b)).norm(dim=1, keepdim=True)
            factor = magnitudes[name].reshape(-1, 1).to(b) / lengths
            carry(layer.owner, layer.attribute, False, layer.layout.to_stored(factor * weight.to(b)))
            factors[name] = b, a = factor * b, a
        if name in biases:
            _add_to_bias(layer, scales[name] * biases[name])
        start[name] = torch.zeros_like(b), a, fingerprint(layer.weight).cpu()
    return Plan({}, list(factors), factors, start=start)


def _take_factors(
    model: nn.Module, folder: Path, contents: Contents, stored_names: Mapping[str, str]
) -> tuple[dict[str, Layer], dict[str, tuple[Tensor, Tensor]], dict[str, float]]:
    """Each layer that has a LoRA; its B, scaled as PEFT would, and A; and that scale. They leave `contents`."""
    layers, factors, scales = {}, {}, {}
    doubled = config.doubles_attention_output(contents.config)
    for target, group in names.lora_targets(model).items():
        for layer in group:
            if not all(key in contents.tensors for key in names.factor_names(layer)):
                continue
            b, a = (contents.tensors.pop(key).flatten(1) for key in names.factor_names(layer))
            rank, scale = config.rank_and_scale(contents.config, stored_names.get(target, target), target)
            if len(a) != rank or b.shape[1] != rank:
                raise ValueError(
                    f"{folder} holds parts of two adapters: {CONFIG} gives layer {layer.name!r} rank {rank}, and its "
                    f"weights have rank {len(a)}. Save it again"
                )
            scale *= 2 if doubled and layer is not group[0] else 1
            layers[layer.name], scales[layer.name] = layer, scale
            factors[layer.name] = b.to(torch.promote_types(b.dtype, torch.float32)) * scale, a
    return layers, factors, scales


def _take(contents: Contents, layers: Mapping[str, Layer], tensor: str, setting: str) -> dict[str, Any]:
    """The `tensor` of each layer that has one, if the config has `setting`. They leave `contents`."""
    keys = {name: f"{name}.{tensor}" for name in layers if contents.config.get(setting)}
    return {name: contents.tensors.pop(key) for name, key in keys.items() if key in contents.tensors}


def _scalable(layer: Layer) -> bool:
    return not (layer.packed or layer.embeds)


def _add_to_bias(layer: Layer, term: Tensor) -> None:
    if layer.bias is None:
        replace(layer.owner, "bias", layer.weight.new_zeros(term.shape))
    assert layer.bias is not None
    carry(layer.owner, "bias", True, layer.bias + term.to(layer.bias.device))
