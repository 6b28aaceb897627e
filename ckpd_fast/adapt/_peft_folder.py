"""Adapters alone, as a folder in PEFT's LoRA format."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ckpd_fast import files
from ckpd_fast.adapt._adapter import Adapter
from ckpd_fast.adapt._arguments import listing
from ckpd_fast.adapt._fingerprint import fingerprint
from ckpd_fast.adapt._inject import adapter_parameters, adapters_in, inject
from ckpd_fast.adapt._layers import Layer, find_layers, look_up
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.text import read_text

_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# So many numbers of a layer's fingerprint tell the checkpoint that an adapter belongs to.
_SKETCH = 32
# Earlier versions applied the LoRA of `nn.MultiheadAttention`'s output twice, so their files count double there.
_PEFT_VERSION = (0, 22, 0)


def save_adapter(model: nn.Module, folder: files.PathLike) -> None:
    """Write what training has changed in the adapted layers, as a LoRA on the weights from before training.

    `load_adapter` and `PeftModel.from_pretrained` both read it. The change B₁A₁ − B₀A₀ has twice the adapters' rank.
    """
    model, folder = _unwrapped(model), Path(folder)
    if not (injected := adapters_in(model)):
        raise ValueError("model: it has no adapters; save them before merge, or inject the plan that merge returned")
    changes = {layer.name: _change(adapter) for layer, adapter in injected}
    if bad := [name for name, pair in changes.items() if not all(factor.isfinite().all() for factor in pair)]:
        raise ValueError(f"model: the adapter of layer {bad[0]!r} has diverged to NaN or infinite values")
    rank, tensors, targets = max(len(a) for _, a in changes.values()), dict[str, Tensor](), []
    for target, parts in _targets(model).items():
        if any(layer.name in changes for layer in parts.values()):
            targets.append(target)
            for key, layer in parts.items():
                tensors |= _stored(key, layer, rank, changes.pop(layer.name, None))
    if changes:
        raise ValueError(f"model: PEFT has no LoRA layer for {listing(changes)}; keep the plan that merge returns")
    ours = set(adapter_parameters(model))
    if others := [
        name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter not in ours
    ]:
        warnings.warn(f"save_adapter: {listing(others, 3)} can train too, and are not saved", stacklevel=2)

    # PEFT takes a listed name for any module whose name ends in it, and a text for a regular expression.
    names = [name for name, _ in model.named_modules()]
    ambiguous = any(name.endswith(f".{target}") for target in targets for name in names)
    config = {
        "peft_type": "LORA",
        "peft_version": ".".join(map(str, _PEFT_VERSION)),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": "|".join(map(re.escape, targets)) if ambiguous else targets,
        "fan_in_fan_out": any(layer.transposed for layer, _ in injected),
        "inference_mode": True,
    }
    sketches = {layer.name: adapter.origin()[2][:_SKETCH].tolist() for layer, adapter in injected}
    with files.replacing(folder / _CONFIG) as described, files.replacing(folder / _WEIGHTS) as weights:
        described.write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
        save_file(tensors, weights, {"format": "pt", "sketches": json.dumps(sketches)})


def load_adapter(model: nn.Module, folder: files.PathLike, *, freeze: bool = False) -> None:
    """Inject a folder from `save_adapter`, or any plain LoRA of PEFT's, into a model with the original weights.

    It can then be trained further, merged or ejected. Nothing changes if it does not fit.
    """
    model, folder = _unwrapped(model), Path(folder)
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not an adapter folder: it has no {name}")
    with files.damage_named(folder / _WEIGHTS), safe_open(folder / _WEIGHTS, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        sketches = json.loads((file.metadata() or {}).get("sketches", "{}"))
    with files.damage_named(folder / _CONFIG):
        config = json.loads(read_text(folder / _CONFIG))
        _check_plain(folder, config)
        factors = dict(_factors(model, config, tensors))
    if tensors or not factors:
        raise ValueError(f"{folder} has weights that are no LoRA of a layer of this model: {listing(tensors, 4)}")
    start = {}
    for name, layer in look_up("folder", model, list(factors)).items():
        found, (b, a) = fingerprint(layer.weight).cpu(), factors[name]
        expected = torch.tensor(sketches[name]) if name in sketches else found[:_SKETCH]
        # Wide enough for the same checkpoint in bfloat16.
        if expected.shape != found[:_SKETCH].shape or (found[:_SKETCH] - expected).norm() > 2e-2 * expected.norm():
            raise ValueError(f"{folder} was trained on another weight in layer {name!r}; load the original checkpoint")
        start[name] = torch.zeros_like(b), a, found
    inject(model, Plan({}, list(factors), factors, start=start), freeze=freeze)


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = (
        model.module if isinstance(model, nn.parallel.DistributedDataParallel) else getattr(model, "_orig_mod", None)
    )
    return model if inner is None else _unwrapped(inner)


def _change(adapter: Adapter) -> tuple[Tensor, Tensor]:
    """B₁A₁ − B₀A₀ as (B₁ − B₀) A₁ + B₀ (A₁ − A₀). Neither term is large, so half precision cancels no digits."""
    b, a = adapter.b.detach(), adapter.a.detach()
    first_b, first_a, _ = adapter.origin()
    if not first_b.any() or torch.equal(a, first_a):
        return b - first_b, a
    return torch.cat([b - first_b, first_b], 1), torch.cat([a, a - first_a])


def _targets(model: nn.Module) -> dict[str, dict[str, Layer]]:
    """The modules that PEFT can wrap, each with its layers under the names that PEFT stores."""
    layers = find_layers(model, convolutions=True)
    targets = {name: {name: layer} for name, layer in layers.items() if name and layer.attribute == "weight"}
    for layer in layers.values():
        if isinstance(layer.owner, nn.MultiheadAttention):
            name = layer.owner_name
            output = f"{name}.out_proj".removeprefix(".")
            targets.pop(output, None)
            if name and layer.attribute == "in_proj_weight":
                targets[name] = {name: layer, f"{name}.base_layer.out_proj": layers[output]}
    return targets


def _stored(key: str, layer: Layer, rank: int, change: tuple[Tensor, Tensor] | None) -> dict[str, Tensor]:
    """Padded with zeros to the one rank that the folder states."""
    b, a = change or (torch.zeros(len(layer.weight), 0), torch.zeros(0, layer.weight.shape[1]))
    b, a = F.pad(b, (0, rank - len(a))), F.pad(a, (0, 0, 0, rank - len(a)))
    if layer.convolves:
        b, a = b[..., None, None], a.unflatten(1, layer.parameter.shape[1:])
    return {f"{_PREFIX}{key}.lora_{side}.weight": x.cpu().contiguous() for side, x in (("A", a), ("B", b))}


def _check_plain(folder: Path, config: Mapping[str, Any]) -> None:
    variants = [
        key for key in ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication") if config.get(key)
    ]
    if config["peft_type"] != "LORA" or variants:
        raise ValueError(f"{folder} is no plain LoRA: it has {', '.join(variants) or config['peft_type']}")
    if str(start := config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        raise ValueError(f"{folder} starts from {start}, which rewrites the base weights; have PEFT convert it to LoRA")


def _factors(
    model: nn.Module, config: Mapping[str, Any], tensors: dict[str, Tensor]
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """B, scaled as PEFT would, and A of each layer. They are taken out of `tensors`."""
    early = tuple(map(int, re.findall(r"\d+", config.get("peft_version") or "")[:3])) < _PEFT_VERSION
    for target, parts in _targets(model).items():
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((v for key, v in patterns if re.fullmatch(rf"(.*\.)?({key})", target)), config["lora_alpha"])
        for key, layer in parts.items():
            keys = [f"{_PREFIX}{key}.lora_{side}.weight" for side in "BA"]
            if all(key in tensors for key in keys):
                b, a = (tensors.pop(key).flatten(1) for key in keys)
                scale = alpha / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
                scale *= 2 if early and key != target else 1
                yield layer.name, (b.to(torch.promote_types(b.dtype, torch.float32)) * scale, a)
