"""The model folder: `model.json`, and the files that it names for the model and for the version before its last change.

A change writes new files, then replaces `model.json` in one rename, then removes the files that it no longer names.
Whenever it is stopped, the folder holds a whole model: the old one or the new.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from ckpd_fast import files, runtime
from ckpd_fast.config.trees import differences, flatten
from ckpd_fast.state import State, forgotten_since, lineage
from ckpd_fast.storage import versions
from ckpd_fast.storage.manifest import (
    CHECKPOINT,
    FORMAT_VERSION,
    MANIFEST,
    Version,
    files_of,
    holds_checkpoint,
    holds_model,
    read_checkpoint_header,
    read_manifest,
)

Forget = Callable[[State, Sequence[str]], State]

# While a change runs, it lists the tensor files that are ours, so that the next one can clear up after a kill.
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
    """Drafts, files that a change has replaced or never finished, and the checkpoint of a session that is stored."""
    files.remove_drafts(folder)
    current = _readable_manifest(folder)
    if holds_model(folder) and not current:
        return  # A damaged manifest does not say which files are the model's.
    for name in _journal(folder) - files_of(current):
        (folder / name).unlink(missing_ok=True)
    (folder / _JOURNAL).unlink(missing_ok=True)
    if current and (stopped := read_checkpoint_header(folder)):
        # The session of a `train --overwrite` can have the name of the stored base session.
        names = lineage(current["sessions"])
        replaces_it = stopped.get("parent", names[-1]) in names
        if stopped.get("identity") in names[1 if replaces_it else 0 :]:
            (folder / CHECKPOINT).unlink()


@contextmanager
def _changing(folder: Path, new: set[str]) -> Iterator[None]:
    """The block writes the files `new` and then the manifest. Those of ours that the manifest does not name then go."""
    ours = _journal(folder) | files_of(_readable_manifest(folder)) | new
    files.write_text(folder / _JOURNAL, "\n".join(ours))
    try:
        yield
    finally:
        for name in ours - files_of(_readable_manifest(folder)):
            (folder / name).unlink(missing_ok=True)
        (folder / _JOURNAL).unlink()


def save(state: State, folder: Path, overwrite: bool = False, forget: Forget | None = None) -> None:
    """Without `overwrite`, a model may only replace an earlier state of itself.

    With `forget`, what it replaces is kept for `undo`, less the classes that have been forgotten since.
    """
    runtime.on_leader(lambda: _save(state, folder, overwrite, forget))


def _save(state: State, folder: Path, overwrite: bool, forget: Forget | None) -> None:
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
        new = versions.entry(state)
        previous, rewritten = _previous(folder, new, forget) if forget else (None, None)
        with _changing(folder, files_of(new | {"previous": previous})):
            if previous and rewritten:
                previous = versions.write(rewritten, previous, folder)
            files.write_json(folder / MANIFEST, versions.write(state, new, folder) | {"previous": previous})


def _previous(folder: Path, new: Version, forget: Forget) -> tuple[Version | None, State | None]:
    """The version that `undo` will bring back once `new` is stored, and its state if its files have to be written."""
    if not (current := _readable_manifest(folder)):
        return None, None
    before, after = lineage(current["sessions"]), lineage(new["sessions"])
    changes = after[len(before) :] if after[: len(before)] == before else after
    settings = set(differences(current["config"], new["config"])).intersection(flatten(current["config"]))
    # Saving again is no change, and forgetting is none that could be undone.
    if all(name.startswith("forget") for name in changes) and not settings:
        previous = current["previous"]
        if previous and changes and lineage(previous["sessions"])[0] != after[0]:
            return None, None  # Another model's classes cannot be matched with the forgotten ones.
    else:
        previous = current | {"previous": None}
    gone = forgotten_since(previous["sessions"], new["sessions"]) if previous else []
    # An earlier format is written anew, since its weights file holds training images.
    if not previous or (not gone and previous["format_version"] == FORMAT_VERSION):
        return previous, None
    try:
        state = versions.build(previous, versions.read_tensors(previous, folder), folder)
        state = forget(state, gone) if gone else state
    except (FileNotFoundError, ValueError):
        return None, None  # It is damaged, or had no other class.
    return versions.entry(state), state


def undo(folder: Path) -> tuple[Version, Version]:
    """Put the previous version in the model's place. Returns the version that was undone, and that one."""
    with lock(folder):
        current = read_manifest(folder)
        if not (previous := current["previous"]):
            raise ValueError(f"{folder} holds no earlier version: only the last change can be undone, and only once")
        versions.read_tensors(previous, folder)  # A whole model never gives way to a damaged one.
        with _changing(folder, set()):
            files.write_json(folder / MANIFEST, previous)
        return current, previous


def _is_foreign(manifest: Path) -> bool:
    """A damaged manifest of ours still starts with its version."""
    with manifest.open("rb") as file:
        return bool(start := file.read(1 << 16).strip()) and b"format_version" not in start


def _journal(folder: Path) -> set[str]:
    text = (folder / _JOURNAL).read_text("utf-8") if (folder / _JOURNAL).is_file() else ""
    return set(re.findall(r"(?:weights|images)-[0-9a-f]{12}\.safetensors", text))


def _readable_manifest(folder: Path) -> Version | None:
    try:
        return read_manifest(folder)
    except (FileNotFoundError, ValueError):
        return None


def holds_work(folder: Path) -> bool:
    return holds_model(folder) or holds_checkpoint(folder)


def history(folder: Path) -> list[dict[str, Any]]:
    """The records of the stored model's sessions; none if there is no model, or a damaged one."""
    manifest = _readable_manifest(folder)
    return manifest["sessions"] if manifest else []


def load(folder: Path, device: str, scoring_only: bool = False) -> State:
    """Rank 0 reads it for all. Takes no lock, so that a read-only folder loads.

    With `scoring_only` it may open sooner, as a model that cannot learn or be saved.
    """
    place = runtime.pick_device(device)
    state = runtime.on_leader(lambda: versions.build(*_read(folder), folder, scoring_only))
    state.classifier.to(place)
    return state


def _read(folder: Path) -> tuple[Version, dict[str, Tensor]]:
    """A writer may replace the model meanwhile. Each library has its own error for that, and images go unmissed."""
    while True:
        manifest = read_manifest(folder)
        try:
            tensors = versions.read_tensors(manifest, folder)
            if "classifier/memory.images" in tensors or read_manifest(folder) == manifest:
                return manifest, tensors
        except (OSError, RuntimeError, ValueError):
            if read_manifest(folder) == manifest:
                raise


def drop_checkpoint(folder: Path) -> None:
    path = folder / CHECKPOINT
    runtime.on_leader(lambda: path.unlink() if holds_checkpoint(folder) else None)


def remove(folder: Path) -> None:
    """Delete a model that we wrote, and its folder unless something else is in it."""
    if holds_model(folder):
        with _changing(folder, set()):
            (folder / MANIFEST).unlink()
    _clear_leftovers(folder)
    (folder / ".lock").unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
