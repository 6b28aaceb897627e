"""What a model folder says about itself. Reading it needs no torch."""

import json
import struct
from pathlib import Path
from typing import Any

from ckpd_fast import files

MANIFEST = "model.json"
CHECKPOINT = "checkpoint.safetensors"


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def holds_checkpoint(folder: Path) -> bool:
    return read_checkpoint_header(folder) is not None


def read_checkpoint_header(folder: Path) -> dict[str, Any] | None:
    return files.header_of(folder / CHECKPOINT, "checkpoint")


def read_manifest(folder: Path) -> dict[str, Any]:
    if not holds_model(folder):
        hint = "; its training was stopped, and --resume continues it" if holds_checkpoint(folder) else ""
        hint = f"; did you mean {folder / 'model'}?" if holds_model(folder / "model") else hint
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {MANIFEST}{hint}")
    return files.read_json(folder / MANIFEST, ("weights", "sha256", "backbone", "config", "sessions", "carried"))


def read_info(folder: Path) -> dict[str, Any]:
    """What `ckpd info` prints. The weights' checksum is not checked."""
    manifest = read_manifest(folder)
    weights = folder / Path(manifest["weights"]).name
    try:
        counts, size = _counts(weights), weights.stat().st_size
    except FileNotFoundError:
        if read_manifest(folder) != manifest:  # a writer has just replaced the model
            return read_info(folder)
        raise FileNotFoundError(f"{weights}, which {MANIFEST} names, is missing") from None
    with files.damage_named(folder / MANIFEST):
        return describe(manifest["sessions"], counts, manifest["backbone"], manifest["config"]) | {"bytes": size}


def _counts(weights: Path) -> list[int]:
    """Read by hand, since importing NumPy for safetensors would be a third of `ckpd info`'s time."""
    with files.damage_named(weights), weights.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), weights.stat().st_size))
        start, stop = json.loads(header)["classifier/memory.counts"]["data_offsets"]
        file.seek(start, 1)
        if len(content := file.read(stop - start)) < stop - start:
            raise ValueError(f"{weights} is damaged or truncated")
        return [count for (count,) in struct.iter_unpack("<q", content)]


def describe(
    history: list[dict[str, Any]], counts: list[int], backbone: dict[str, Any], config: dict[str, Any]
) -> dict[str, Any]:
    classes = [name for record in history for name in record["new_classes"]]
    return {
        "classes": classes,
        "images": dict(zip(classes, counts, strict=True)),
        "sessions": [
            {key: record.get(key, []) for key in ("new_classes", "extended_classes", "images", "steps", "layers")}
            for record in history
        ],
        "backbone": backbone["name"],
        "image_size": backbone["image_size"],
        "head": config["head"],
        "recipe": config["name"],
    }
