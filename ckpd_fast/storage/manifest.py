"""What a model folder says about itself. Reading it needs no torch."""

from pathlib import Path
from typing import Any

from safetensors import safe_open

from ckpd_fast import files

MANIFEST = "model.json"
CHECKPOINT = "checkpoint.safetensors"


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def holds_checkpoint(folder: Path) -> bool:
    return files.kind_of(folder / CHECKPOINT) == "checkpoint"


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
        with files.damage_named(weights), safe_open(weights, "np") as file:
            counts, size = file.get_tensor("classifier/memory.counts").tolist(), weights.stat().st_size
    except FileNotFoundError:
        if read_manifest(folder) != manifest:  # a writer has just replaced the model
            return read_info(folder)
        raise FileNotFoundError(f"{weights}, which {MANIFEST} names, is missing") from None
    with files.damage_named(folder / MANIFEST):
        return describe(manifest["sessions"], counts, manifest["backbone"], manifest["config"]) | {"bytes": size}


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
