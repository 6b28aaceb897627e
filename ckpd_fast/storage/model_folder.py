"""The model folder: `model.json`, and the one safetensors file that it names.

A save writes a new weights file, then replaces `model.json` in one rename, then removes the old weights. Whenever it
is stopped, the folder holds a whole model: the old one or the new.
"""

import dataclasses
import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from ckpd_fast import files, runtime
from ckpd_fast.adapt import Plan, find_layers
from ckpd_fast.config.loading import checked
from ckpd_fast.models import rebuild_backbone
from ckpd_fast.models.backbones import BackboneSpec, Standalone, stands_alone
from ckpd_fast.models.heads import HEADS
from ckpd_fast.seeds import seeded
from ckpd_fast.state import State, assemble, lineage
from ckpd_fast.storage.manifest import (
    CHECKPOINT,
    MANIFEST,
    holds_checkpoint,
    holds_model,
    read_checkpoint_header,
    read_manifest,
)

# While a save runs, it lists the weights files that are ours, so that the next one can clear up after a kill.
_JOURNAL = ".saving"


def lock(folder: Path) -> BaseFileLock:
    """The writers' lock. One thread may take it again, and the system frees it if the process dies."""
    files.check_name(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return _lock(folder.resolve())


@cache
def _lock(folder: Path) -> BaseFileLock:
    return FileLock(folder / ".lock")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the lock through a whole command, and clear away what a killed one has left.

    Refuses at once if another writer has the lock.
    """

    def claim() -> None:
        try:
            stack.enter_context(lock(folder).acquire(timeout=0))
        except Timeout:
            raise FileExistsError(f"another process is writing to {folder}") from None
        _clear_leftovers(folder)

    with ExitStack() as stack:
        fresh = not folder.exists()
        runtime.on_leader(claim)
        try:
            yield
        finally:
            if fresh and runtime.rank() == 0 and [path.name for path in folder.glob("*")] == [".lock"]:
                remove(folder)


def _clear_leftovers(folder: Path) -> None:
    """Drafts, weights that a save has replaced or never finished, and the checkpoint of a session that is stored."""
    files.remove_drafts(folder)
    current = _current_weights(folder)
    if holds_model(folder) and not current:
        return  # A damaged manifest does not say which weights are the model's.
    for name in _journal(folder) - current:
        (folder / name).unlink(missing_ok=True)
    (folder / _JOURNAL).unlink(missing_ok=True)
    if current and (stopped := read_checkpoint_header(folder)):
        # A base session's may be that of `train --overwrite`, whose session can have the stored one's name.
        later = read_manifest(folder)["sessions"][1:]
        if stopped.get("identity") in {record["id"] for record in later}:
            (folder / CHECKPOINT).unlink()


def save(state: State, folder: Path, overwrite: bool = False) -> None:
    """Without `overwrite`, a model may only replace an earlier state of itself."""
    runtime.on_leader(lambda: _save(state, folder, overwrite))


def _save(state: State, folder: Path, overwrite: bool) -> None:
    with lock(folder):
        _clear_leftovers(folder)
        if holds_model(folder) and overwrite and _is_foreign(folder / MANIFEST):
            raise FileExistsError(f"{folder / MANIFEST} is another program's file; save to another folder")
        if holds_model(folder) and not overwrite:
            theirs = lineage(read_manifest(folder)["sessions"])
            if theirs != lineage(state.history)[: len(theirs)]:
                raise FileExistsError(
                    f"{folder} holds sessions or changes that this model lacks, and saving would lose them; "
                    "save to another folder, or pass overwrite=True"
                )
        weights = folder / f"weights-{uuid.uuid4().hex[:12]}.safetensors"
        backbone = state.classifier.backbone
        tensors = files.prefixed("classifier", backbone.stable_weights(state.classifier.state_dict()))
        carried = {backbone.stable_name(name): pair for name, pair in _carried(state).items()}
        for name, (b, a) in carried.items():
            tensors |= {f"carried/b/{name}": b, f"carried/a/{name}": a}
        manifest = {
            "weights": weights.name,
            "classes": state.classes,
            "backbone": dataclasses.asdict(state.classifier.backbone.spec),
            "config": state.config.model_dump(exclude={"runtime": {"device"}}),
            "sessions": state.history,
            "carried": list(carried),
        }
        journal = _journal(folder) | _current_weights(folder) | {weights.name}
        files.write_text(folder / _JOURNAL, "\n".join(journal))
        try:
            files.write(weights, "weights", {}, tensors)
            files.write_json(folder / MANIFEST, manifest | {"sha256": _sha256(weights)})
        finally:
            for name in journal - _current_weights(folder):
                (folder / name).unlink(missing_ok=True)
            (folder / _JOURNAL).unlink()


def _is_foreign(manifest: Path) -> bool:
    """A damaged manifest of ours still starts with its version."""
    return bool(text := manifest.read_bytes().strip()) and b"format_version" not in text


def _carried(state: State) -> dict[str, tuple[Tensor, Tensor]]:
    return {name: state.carried.factors[name] for name in state.carried.selected} if state.carried else {}


def _journal(folder: Path) -> set[str]:
    path = folder / _JOURNAL
    return set(re.findall(r"weights-[0-9a-f]{12}\.safetensors", path.read_text("utf-8"))) if path.is_file() else set()


def _current_weights(folder: Path) -> set[str]:
    try:
        return {Path(read_manifest(folder)["weights"]).name}
    except (FileNotFoundError, ValueError):
        return set()


def load(folder: Path, device: str, scoring_only: bool = False) -> State:
    """Rank 0 reads it for all. Takes no lock, so that a read-only folder loads.

    With `scoring_only` it may open sooner, as a model that cannot learn or be saved.
    """
    place = runtime.pick_device(device)
    state = runtime.on_leader(lambda: _load(folder, scoring_only))
    state.classifier.to(place)
    return state


def _load(folder: Path, scoring_only: bool) -> State:
    manifest, tensors = _read(folder)
    first_release = "classifier/memory.samples" not in tensors
    with files.damage_named(folder / MANIFEST):
        config = checked(manifest["config"], str(folder / MANIFEST))
        HEADS.find(f"the head of the model in {folder}", config.head)
        # A model without `levels` was taught with each deep image on a scale of its own, and keeps that.
        spec, weights = BackboneSpec(**{"levels": None} | manifest["backbone"]), files.under("classifier", tensors)
        with seeded():
            if scoring_only and stands_alone(spec):
                own_part = {name: weights.pop(name) for name in list(weights) if name.startswith("backbone.")}
                classifier = assemble(Standalone(spec, own_part), config)
            else:
                classifier = assemble(rebuild_backbone(spec), config)
            for record in manifest["sessions"]:
                classifier.grow(len(record["new_classes"]))
        backbone = classifier.backbone
        own = {backbone.stable_name(name): name for name in find_layers(backbone)}
        stored = {name: (tensors[f"carried/b/{name}"], tensors[f"carried/a/{name}"]) for name in manifest["carried"]}
    try:
        classifier.load_state_dict(backbone.own_weights(weights, classifier.state_dict()))
    except RuntimeError as error:
        raise ValueError(f"the weights in {folder} do not fit the model that {MANIFEST} describes: {error}") from error
    if first_release and classifier.head.base_classes == 1 and classifier.head.uses_means:
        # The first release centred such a model on its one base class, which could then never win.
        classifier.head.fit(classifier.memory.statistics())
    # The factors are already merged in. If the library has cut their layers differently since, `kpd` decomposes anew.
    factors = {own.get(backbone.stable_name(name), ""): pair for name, pair in stored.items()}
    carried = Plan({}, list(factors), factors) if factors and "" not in factors else None
    return State(config, classifier.requires_grad_(False).eval(), manifest["sessions"], carried)


def drop_checkpoint(folder: Path) -> None:
    path = folder / CHECKPOINT
    runtime.on_leader(lambda: path.unlink() if holds_checkpoint(folder) else None)


def remove(folder: Path) -> None:
    """Delete a model that we wrote, and its folder unless something else is in it."""
    if weights := _current_weights(folder):
        # Listed first, so that a kill leaves neither a manifest without weights nor weights that nobody knows of.
        files.write_text(folder / _JOURNAL, "\n".join(_journal(folder) | weights))
    (folder / MANIFEST).unlink(missing_ok=True)
    _clear_leftovers(folder)
    (folder / ".lock").unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    while True:
        manifest = read_manifest(folder)
        weights = folder / Path(manifest["weights"]).name
        try:
            if _sha256(weights) != manifest["sha256"]:
                raise ValueError(f"{weights} is damaged or truncated: its checksum is not the one in {MANIFEST}")
            return manifest, files.read(weights, "weights", lambda _, tensors: tensors)
        except (OSError, RuntimeError, ValueError):
            # A writer may have replaced the model since the manifest was read. Each library has its own error for that.
            if read_manifest(folder) != manifest:
                continue
            if not weights.exists():
                raise FileNotFoundError(f"{weights}, which {MANIFEST} names, is missing") from None
            raise


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
