"""Sessions and edits on a model folder, which holds the last good model whenever the process stops."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckpd_fast import runtime
from ckpd_fast.config.loading import resumed
from ckpd_fast.config.schema import FIXED_BY_BASE
from ckpd_fast.events import Reporter
from ckpd_fast.inference.check import Refused
from ckpd_fast.inference.wording import counted
from ckpd_fast.learner import new_state, store, stored_state
from ckpd_fast.state import State, lineage
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.manifest import CHECKPOINT, Version, read_checkpoint_header, read_manifest
from ckpd_fast.storage.resume import adding_session, continues, editing_model
from ckpd_fast.training.request import Request
from ckpd_fast.training.session import run_session


class Taught(NamedTuple):
    state: State
    changed: bool
    """False if the model had already learned these images."""


def create_model(folder: Path, request: Request, preset: str, settings: Mapping[str, Any], overwrite: bool) -> Taught:
    """The base session. An earlier model in `folder` stays until the new one is whole, and `undo` brings it back."""
    with model_folder.claimed(folder):
        going_on = continues(folder, resume=request.resume, overwrite=overwrite)
        history, stopped = runtime.on_leader(lambda: (model_folder.history(folder), read_checkpoint_header(folder)))
        state = new_state(preset, settings)
        # A checkpoint beside a finished model is that of its replacement, or else is refused as another session's.
        if going_on and runtime.on_leader(lambda: model_folder.holds_model(folder)) and not (stopped or overwrite):
            state = _finished_model(folder, request, state, settings)
        if history and stopped and "parent" not in stopped and request.resume and history[-1].get("edits"):
            raise FileExistsError(f"{folder} holds a model that has been edited; pass --overwrite alone to replace it")
        request = replace(request, replaces=lineage(history)[-1] if history else None)
        return _teach(state, request, folder, overwrite or bool(stopped))


def _finished_model(folder: Path, request: Request, wanted: State, settings: Mapping[str, Any]) -> State:
    """The model in `folder`, if it is the one that was asked for."""
    manifest = runtime.on_leader(lambda: read_manifest(folder))
    conflicts = resumed(wanted.config, manifest["config"])[1]
    if conflicts := [key for key in conflicts if key.partition(".")[0] in ("name", "seed", *FIXED_BY_BASE)]:
        differs = ", ".join(conflicts)
        raise FileExistsError(f"{folder} holds a model that differs in {differs}; pass --overwrite to replace it")
    state = stored_state(folder, settings)
    if request.classes != set(state.classes):
        raise FileExistsError(f"{folder} holds a model of other classes; pass --overwrite to replace it")
    return state


def add_session(
    folder: Path, request: Request, settings: Mapping[str, Any], recipe: str | None, out: Path | None, overwrite: bool
) -> Taught:
    """One more session on the model in `folder`, in place or into `out`. `overwrite` gives up a stopped one."""
    out = folder if out is None or out.resolve() == folder.resolve() else out
    with adding_session(out, resume=request.resume, overwrite=overwrite):
        if out != folder and runtime.on_leader(lambda: model_folder.holds_model(out)):
            if not (request.resume and runtime.on_leader(lambda: _is_result(out, folder, request))):
                raise FileExistsError(f"{out} already holds a model; pass another --out, or learn into it in place")
            # A finished session is only confirmed: other images of its classes must not extend them.
            folder, request = out, replace(request, extend=False)
        return _teach(stored_state(folder, settings, recipe=recipe), request, out, overwrite=False)


def _is_result(out: Path, source: Path, request: Request) -> bool:
    """Whether `out` holds the model in `source` after exactly one more session, on these classes."""
    *earlier, last = read_manifest(out)["sessions"]
    same_start = lineage(earlier) == lineage(read_manifest(source)["sessions"])
    return same_start and request.classes == {*last["new_classes"], *last["extended_classes"]}


def _teach(state: State, request: Request, folder: Path, overwrite: bool) -> Taught:
    _announce(state, request)
    try:
        learned = run_session(state, replace(request, checkpoint=folder / CHECKPOINT))
    except (Refused, FloatingPointError):
        model_folder.drop_checkpoint(folder)  # resuming it would only end the same way
        raise
    store(learned, folder, overwrite)
    # A session that had nothing to learn has not touched the checkpoint, which may be another's.
    if changed := len(learned.history) > len(state.history):
        model_folder.drop_checkpoint(folder)
    return Taught(learned, changed)


def _announce(state: State, request: Request) -> None:
    sizes = Counter(sample.label for sample in request.samples)
    (_, most), (smallest, fewest) = sizes.most_common()[0], sizes.most_common()[-1]
    each = f"{most:,} a class" if most == fewest else f"{fewest:,} to {most:,} a class; {smallest} has the fewest"
    found = f"{counted(len(sizes), 'class', 'classes')} and {counted(len(request.samples), 'image')}"
    Reporter(request.callback, len(state.history), state.device).note(f"Found {found} in {request.source} ({each}).")


def edit_model(folder: Path, change: Callable[[State], State], settings: Mapping[str, Any] | None = None) -> State:
    """Store a change that does not train. It runs on the CPU unless `settings` name a device."""
    with editing_model(folder):
        state = change(stored_state(folder, {"runtime.device": "cpu", **(settings or {})}))
        store(state, folder)
        return state


def undo(folder: Path) -> tuple[Version, Version]:
    """The version that was undone, and the one that the folder holds again."""
    with editing_model(folder):
        return model_folder.undo(folder)
