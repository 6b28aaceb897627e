"""The two files of an adapter folder."""

import json
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ckpd_fast import files
from ckpd_fast.text import read_text

CONFIG, _WEIGHTS, _PICKLED_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_NOTES = ("sketches", "samples", "trained", "vocabulary", "packed", "embedded")


class Contents(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: dict[str, Any]
    """What `save_adapter` adds in the metadata of the weights, which PEFT ignores."""


def write(folder: Path, contents: Contents) -> None:
    """A write that is killed leaves the old adapter, the new one, or a folder that no loader takes for either."""
    config, text = folder / CONFIG, (json.dumps(contents.config, indent=1) + "\n").encode()
    metadata = {"format": "pt"} | {key: json.dumps(note, separators=(",", ":")) for key, note in contents.notes.items()}
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {key: x.detach().to("cpu", copy=True).contiguous() for key, x in contents.tensors.items()}
    with files.replacing(config) as described, files.replacing(folder / _WEIGHTS) as weights:
        described.write_bytes(text)
        save_file(tensors, weights, metadata)
        # The weights take their place first, and must not meet a config that describes others.
        if config.is_file() and config.read_bytes() != text:
            config.unlink(missing_ok=True)


def remove_embedded(folder: Path) -> None:
    """Remove an adapter that `save_pretrained` left beside earlier weights, or it would be applied to the new ones."""
    with suppress(OSError, SafetensorError), safe_open(folder / _WEIGHTS, "pt") as file:
        if "embedded" in (file.metadata() or {}):
            for name in (CONFIG, _WEIGHTS):
                (folder / name).unlink()


def read(folder: Path) -> Contents:
    weights = next((folder / name for name in (_WEIGHTS, _PICKLED_WEIGHTS) if (folder / name).is_file()), None)
    if not (folder / CONFIG).is_file():
        cause = "; the saving may have been interrupted" if weights else ""
        raise FileNotFoundError(f"{folder} is not an adapter folder: it has no {CONFIG}{cause}")
    if weights is None:
        raise FileNotFoundError(f"{folder} is not an adapter folder: it has no {_WEIGHTS}")
    with files.damage_named(weights):
        tensors, notes = _read_safetensors(weights) if weights.name == _WEIGHTS else (_read_pickled(weights), {})
    with files.damage_named(folder / CONFIG):
        return Contents({**json.loads(read_text(folder / CONFIG))}, tensors, notes)


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with safe_open(path, "pt") as file:
        notes = {key: json.loads(text) for key, text in (file.metadata() or {}).items() if key in _NOTES}
        return {key: file.get_tensor(key) for key in file.keys()}, notes  # noqa: SIM118


def _read_pickled(path: Path) -> dict[str, Tensor]:
    try:
        return {**torch.load(path, "cpu", weights_only=True)}
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors") from error
