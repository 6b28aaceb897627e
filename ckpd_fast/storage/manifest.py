"""What a model folder says about itself. Reading it needs no torch."""

from pathlib import Path
from typing import Any

from ckpd_fast import files
from ckpd_fast.storage import migrations

MANIFEST = "model.json"
CHECKPOINT = "checkpoint.safetensors"
FORMAT_VERSION = 2

Version = dict[str, Any]
"""One version of a model: the manifest itself, or the one under its key `previous`."""


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def holds_checkpoint(folder: Path) -> bool:
    return read_checkpoint_header(folder) is not None


def read_checkpoint_header(folder: Path) -> dict[str, Any] | None:
    return files.header_of(folder / CHECKPOINT, "checkpoint")


def read_manifest(folder: Path) -> Version:
    if not holds_model(folder):
        hint = "; its training was stopped, and --resume continues it" if holds_checkpoint(folder) else ""
        hint = f"; did you mean {folder / 'model'}?" if holds_model(folder / "model") else hint
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {MANIFEST}{hint}")
    required = ("weights", "sha256", "backbone", "config", "sessions", "carried")
    manifest = files.read_json(folder / MANIFEST, required, newest=FORMAT_VERSION)
    with files.damage_named(folder / MANIFEST):
        manifest = migrations.manifest(manifest)
        return manifest | {key: manifest[key] for key in ("images", "previous")}


def classes_of(history: list[dict[str, Any]]) -> list[str]:
    return [name for record in history for name in record["new_classes"]]


def stored_classes(folder: Path) -> list[str]:
    return classes_of(read_manifest(folder)["sessions"])


def files_of(version: Version | None) -> set[str]:
    """The names of the tensor files of a version, and of the one before it."""
    if not version:
        return set()
    return {Path(version[key]).name for key in ("weights", "images") if version[key]} | files_of(version["previous"])


def read_info(folder: Path) -> dict[str, Any]:
    """What `ckpd info` prints. No checksum is checked."""
    manifest = read_manifest(folder)
    weights = folder / Path(manifest["weights"]).name
    try:
        size = weights.stat().st_size
        with files.damage_named(weights):
            counts, exemplars = migrations.image_counts(manifest, weights)
    except FileNotFoundError:
        if read_manifest(folder) != manifest:  # a writer has just replaced the model
            return read_info(folder)
        raise FileNotFoundError(f"{weights}, which {MANIFEST} names, is missing") from None
    if manifest["images"] and not (folder / Path(manifest["images"]).name).exists():
        exemplars = 0
    with files.damage_named(folder / MANIFEST):
        facts = describe(manifest["sessions"], counts, exemplars, manifest["backbone"], manifest["config"])
    return facts | {"bytes": size}


def describe(
    history: list[dict[str, Any]], counts: list[int], exemplars: int, backbone: dict[str, Any], config: dict[str, Any]
) -> dict[str, Any]:
    return {
        "classes": classes_of(history),
        "images": dict(zip(classes_of(history), counts, strict=True)),
        "stored_images": exemplars,
        "sessions": [
            {key: record[key] for key in ("new_classes", "extended_classes", "images", "steps", "layers")}
            for record in history
        ],
        "backbone": backbone["name"],
        "image_size": backbone["image_size"],
        "head": config["head"],
        "recipe": config["name"],
    }
