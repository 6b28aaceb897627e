"""One version of a model as files: the weights, the training images, and its entry in `model.json`."""

import dataclasses
import hashlib
import uuid
from pathlib import Path

from torch import Tensor

from ckpd_fast import files, limits
from ckpd_fast.adapt import Plan, find_layers
from ckpd_fast.config.loading import checked
from ckpd_fast.models import rebuild_backbone
from ckpd_fast.models.backbones import BackboneSpec, Standalone, stands_alone
from ckpd_fast.models.classifier import Memory
from ckpd_fast.models.heads import HEADS
from ckpd_fast.seeds import seeded
from ckpd_fast.state import State, assemble
from ckpd_fast.storage import migrations
from ckpd_fast.storage.manifest import FORMAT_VERSION, MANIFEST, Version


def entry(state: State) -> Version:
    """With new names for its files, and no checksums yet."""
    name, backbone, memory = uuid.uuid4().hex[:12], state.classifier.backbone, state.classifier.memory
    return {
        "format_version": FORMAT_VERSION,
        "weights": f"weights-{name}.safetensors",
        "sha256": None,
        "images": f"images-{name}.safetensors" if memory.has_images else None,
        "images_sha256": None,
        "classes": state.classes,
        "counts": memory.counts.tolist(),
        "stored_images": memory.stored_images,
        "backbone": dataclasses.asdict(backbone.spec),
        "config": state.config.model_dump(exclude={"runtime": {"device"}}),
        "sessions": state.history,
        "carried": [backbone.stable_name(name) for name in (state.carried.selected if state.carried else ())],
        "previous": None,
    }


def write(state: State, version: Version, folder: Path) -> Version:
    """Write the files that this `entry` of the state names. Returns it with their checksums."""
    backbone = state.classifier.backbone
    tensors = files.prefixed("classifier", backbone.stable_weights(state.classifier.state_dict()))
    images = {key: tensors.pop(key) for key in (f"classifier/memory.{name}" for name in Memory.PICTURES)}
    if state.carried:
        for own, name in zip(state.carried.selected, version["carried"], strict=True):
            tensors[f"carried/b/{name}"], tensors[f"carried/a/{name}"] = state.carried.factors[own]
    checksums = {"sha256": _write(folder / version["weights"], "weights", tensors)}
    if version["images"]:
        checksums["images_sha256"] = _write(folder / version["images"], "images", images)
    return version | checksums


def _write(path: Path, kind: str, tensors: dict[str, Tensor]) -> str:
    files.write(path, kind, {}, tensors)
    return _sha256(path)


def read_tensors(version: Version, folder: Path) -> dict[str, Tensor]:
    """Those of the training images too, unless their file has been left out."""
    weights, images = (folder / Path(version[key] or "").name for key in ("weights", "images"))
    if not weights.exists():
        raise FileNotFoundError(f"{weights}, which {MANIFEST} names, is missing")
    tensors = _read(weights, "weights", version["sha256"])
    return tensors | (_read(images, "images", version.get("images_sha256")) if images.is_file() else {})


def _read(path: Path, kind: str, checksum: str | None) -> dict[str, Tensor]:
    if _sha256(path) != checksum:
        remedy = "; without that file the model still predicts" if kind == "images" else ""
        raise ValueError(f"{path} is damaged or truncated: its checksum is not the one in {MANIFEST}{remedy}")
    return files.read(path, kind, lambda _, tensors: tensors)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def build(version: Version, tensors: dict[str, Tensor], folder: Path, scoring_only: bool = False) -> State:
    """On the CPU. With `scoring_only` it may be quicker, and gives a model that cannot learn or be saved."""
    with files.damage_named(folder / MANIFEST):
        config = checked(version["config"], str(folder / MANIFEST))
        HEADS.find(f"the head of the model in {folder}", config.head)
        spec, stored = BackboneSpec(**version["backbone"]), files.under("classifier", tensors)
        limits.check(folder / MANIFEST, spec.image_size, limits.IMAGE_SIZE, "pixels a side")
        with seeded():
            if scoring_only and stands_alone(spec):
                own_part = {name: stored.pop(name) for name in list(stored) if name.startswith("backbone.")}
                classifier = assemble(Standalone(spec, own_part), config)
            else:
                classifier = assemble(rebuild_backbone(spec), config)
            if "memory.images" not in stored:
                classifier.memory.drop_images()
            for record in version["sessions"]:
                classifier.grow(len(record["new_classes"]))
        backbone = classifier.backbone
        own = {backbone.stable_name(name): name for name in find_layers(backbone)}
        pairs = {name: (tensors[f"carried/b/{name}"], tensors[f"carried/a/{name}"]) for name in version["carried"]}
    weights = {f"memory.{name}": classifier.memory.get_buffer(name) for name in Memory.PICTURES}
    weights |= migrations.weights(version, stored, classifier)
    try:
        classifier.load_state_dict(backbone.own_weights(weights, classifier.state_dict()))
    except RuntimeError as error:
        raise ValueError(f"the weights in {folder} do not fit the model that {MANIFEST} describes: {error}") from error
    migrations.mend(classifier, stored)
    # The factors are already merged in. If the library has cut their layers differently since, `kpd` decomposes anew.
    factors = {own.get(backbone.stable_name(name), ""): pair for name, pair in pairs.items()}
    carried = Plan({}, list(factors), factors) if factors and "" not in factors else None
    return State(
        config, classifier.requires_grad_(False).eval(), version["sessions"], carried, version.get("released_config")
    )
