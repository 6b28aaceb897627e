"""The model folder: `model.json`, and the one safetensors file that it names.

A save writes a new weights file, then replaces `model.json` in one rename, then removes the old weights. Whenever it
is stopped, the folder holds a whole model: the old one or the new.
"""

import dataclasses
import hashlib
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from ckpd_fast import files, runtime
from ckpd_fast.adapt import Plan
from ckpd_fast.config.loading import checked
from ckpd_fast.models import rebuild_backbone
from ckpd_fast.models.backbones import BackboneSpec
from ckpd_fast.models.heads import HEADS
from ckpd_fast.seeds import seeded
from ckpd_fast.state import State, assemble

MANIFEST = "model.json"
CHECKPOINT = "checkpoint.safetensors"
_WEIGHTS = "weights-*.safetensors"


def lock(folder: Path) -> BaseFileLock:
    """The writers' lock. One thread may take it again, and the system frees it if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    return _lock(folder.resolve())


@cache
def _lock(folder: Path) -> BaseFileLock:
    return FileLock(folder / ".lock")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the lock through a whole command, and refuse at once if another writer has it."""

    def claim() -> None:
        try:
            stack.enter_context(lock(folder).acquire(timeout=0))
        except Timeout:
            raise FileExistsError(f"another process is writing to {folder}") from None

    with ExitStack() as stack:
        runtime.on_leader(claim)
        yield


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def save(state: State, folder: Path, overwrite: bool = False) -> None:
    """Without `overwrite`, a model may only replace an earlier state of itself."""
    runtime.on_leader(lambda: _save(state, folder, overwrite))


def _save(state: State, folder: Path, overwrite: bool) -> None:
    with lock(folder):
        if holds_model(folder) and not overwrite:
            theirs = [record["id"] for record in read_manifest(folder)["sessions"]]
            if theirs != [record["id"] for record in state.history[: len(theirs)]]:
                raise FileExistsError(
                    f"{folder} holds sessions that this model lacks, and saving would lose them; "
                    "save to another folder, or pass overwrite=True"
                )
        weights = folder / _WEIGHTS.replace("*", uuid.uuid4().hex[:12])
        tensors = files.prefixed("classifier", state.classifier.state_dict())
        for name, (b, a) in (state.carried.factors if state.carried else {}).items():
            tensors |= {f"carried/b/{name}": b, f"carried/a/{name}": a}
        files.write(weights, "weights", {}, tensors)
        manifest = {
            "weights": weights.name,
            "sha256": _sha256(weights),
            "classes": state.classes,
            "backbone": dataclasses.asdict(state.classifier.backbone.spec),
            "config": state.config.model_dump(exclude={"runtime": {"device"}}),
            "sessions": state.history,
            "carried": state.carried.selected if state.carried else [],
        }
        try:
            files.write_json(folder / MANIFEST, manifest)
        except OSError:
            weights.unlink()
            raise
        for stale in [*folder.glob(_WEIGHTS), *files.drafts(folder)]:
            if stale != weights:
                stale.unlink()


def load(folder: Path, device: str) -> State:
    """Rank 0 reads it for all. Takes no lock, so that a read-only folder loads."""
    place = runtime.pick_device(device)
    state = runtime.on_leader(lambda: _load(folder))
    state.classifier.to(place)
    return state


def _load(folder: Path) -> State:
    manifest, tensors = _read(folder)
    with files.damage_named(folder / MANIFEST):
        config = checked(manifest["config"], str(folder / MANIFEST))
        HEADS.find(f"the head of the model in {folder}", config.head)
        with seeded():
            classifier = assemble(rebuild_backbone(BackboneSpec(**manifest["backbone"])), config)
            for record in manifest["sessions"]:
                classifier.grow(len(record["new_classes"]))
        factors = {name: (tensors[f"carried/b/{name}"], tensors[f"carried/a/{name}"]) for name in manifest["carried"]}
    try:
        classifier.load_state_dict(files.under("classifier", tensors))
    except RuntimeError as error:
        raise ValueError(f"the weights in {folder} do not fit the model that {MANIFEST} describes: {error}") from error
    carried = Plan({}, manifest["carried"], factors) if factors else None
    return State(config, classifier.requires_grad_(False).eval(), manifest["sessions"], carried)


def drop_checkpoint(folder: Path) -> None:
    runtime.on_leader(lambda: (folder / CHECKPOINT).unlink(missing_ok=True))


def clear(folder: Path) -> None:
    """Make the folder hold no model. Its weights go with the next save."""
    drop_checkpoint(folder)
    runtime.on_leader(lambda: (folder / MANIFEST).unlink(missing_ok=True))


def read_manifest(folder: Path) -> dict[str, Any]:
    if not holds_model(folder):
        hint = "; its training was stopped, and --resume continues it" if (folder / CHECKPOINT).exists() else ""
        hint = f"; did you mean {folder / 'model'}?" if holds_model(folder / "model") else hint
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {MANIFEST}{hint}")
    return files.read_json(folder / MANIFEST, ("weights", "sha256", "backbone", "config", "sessions", "carried"))


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    manifest = read_manifest(folder)
    weights = folder / Path(manifest["weights"]).name
    try:
        if _sha256(weights) != manifest["sha256"]:
            raise ValueError(f"{weights} is damaged or truncated: its checksum is not the one in {MANIFEST}")
        return manifest, files.read(weights, "weights", lambda _, tensors: tensors)
    except FileNotFoundError:
        # A writer may have replaced the model since the manifest was read.
        if read_manifest(folder) != manifest:
            return _read(folder)
        raise FileNotFoundError(f"{weights}, which {MANIFEST} names, is missing") from None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
