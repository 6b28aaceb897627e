"""Sessions and edits on a model folder, which holds the last good model whenever the process stops."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckpd_fast import runtime
from ckpd_fast.config.schema import FIXED_BY_BASE
from ckpd_fast.config.trees import differences
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.folders import class_folders
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.inference.check import Refused
from ckpd_fast.inference.wording import counted
from ckpd_fast.learner import after_session, new_state, stored_state
from ckpd_fast.state import State, lineage
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.resume import adding_session, continues, editing_model


class Taught(NamedTuple):
    state: State
    changed: bool
    """False if the model had already learned these images."""


def create_model(
    images: Path,
    folder: Path,
    preset: str,
    settings: Mapping[str, Any],
    *,
    resume: bool,
    overwrite: bool,
    callback: Callback | None,
) -> Taught:
    """The base session on class folders. An earlier model in `folder` stays until the new one is whole."""
    samples = class_folders(images)
    with model_folder.claimed(folder):
        going_on = continues(folder, resume=resume, overwrite=overwrite)
        finished, begun = runtime.on_leader(
            lambda: (model_folder.holds_model(folder), model_folder.holds_checkpoint(folder))
        )
        state = new_state(preset, settings)
        # A checkpoint beside a finished model is that of its replacement, or else is refused as another session's.
        if going_on and finished and not (begun or overwrite):
            wanted, state = state.config, stored_state(folder, settings)
            if {sample.label for sample in samples} != set(state.classes):
                raise FileExistsError(f"{folder} holds a model of other classes; pass --overwrite to replace it")
            changed = differences(state.config.model_dump(), wanted.model_dump())
            if changed := [key for key in changed if key.partition(".")[0] in FIXED_BY_BASE]:
                raise FileExistsError(
                    f"{folder} holds a model that differs in {', '.join(changed)}; pass --overwrite to replace it"
                )
        _announce(state, samples, images, callback)
        learned = after_session(
            state, samples, callback=callback, checkpoint=folder / model_folder.CHECKPOINT, resume=resume
        )
        _store(learned, folder, overwrite or begun)
        return Taught(learned, len(learned.history) > len(state.history))


def add_session(
    images: Path,
    folder: Path,
    settings: Mapping[str, Any],
    *,
    resume: bool,
    callback: Callback | None,
    extend: bool = False,
    out: Path | None = None,
    recipe: str | None = None,
    check: Path | None = None,
    max_drop: float | None = None,
    rehearse: Path | None = None,
) -> Taught:
    """One more session on the model in `folder`, in place or into `out`."""
    samples = class_folders(images)
    held_out, earlier = (class_folders(path) if path else None for path in (check, rehearse))
    # Before the lock, which would create a mistyped folder.
    runtime.on_leader(lambda: model_folder.read_manifest(folder))
    out = folder if out is None or out.resolve() == folder.resolve() else out
    with adding_session(out, resume=resume):
        source = folder
        if out != folder and runtime.on_leader(lambda: model_folder.holds_model(out)):
            if not (resume and runtime.on_leader(lambda: _is_result(out, folder, samples))):
                raise FileExistsError(f"{out} already holds a model; pass another --out, or learn into it in place")
            source = out
        state = stored_state(source, settings, recipe=recipe)
        _announce(state, samples, images, callback)
        try:
            learned = after_session(
                state,
                samples,
                callback=callback,
                checkpoint=out / model_folder.CHECKPOINT,
                resume=resume,
                # A finished session is only confirmed: other images of its classes must not extend them.
                extend=extend and source == folder,
                check=held_out,
                max_drop=max_drop,
                rehearse=earlier or (),
            )
        except Refused:
            model_folder.drop_checkpoint(out)
            raise
        _store(learned, out, overwrite=False)
        return Taught(learned, len(learned.history) > len(state.history))


def edit_model(folder: Path, change: Callable[[State], State], settings: Mapping[str, Any] | None = None) -> State:
    """Store a change that does not train. It runs on the CPU unless `settings` name a device."""
    with editing_model(folder):
        state = change(stored_state(folder, {"runtime.device": "cpu", **(settings or {})}))
        model_folder.save(state, folder)
        return state


def _is_result(out: Path, source: Path, samples: Sequence[Sample]) -> bool:
    """Whether `out` holds the model in `source` after exactly one more session, on these classes."""
    *earlier, last = model_folder.read_manifest(out)["sessions"]
    taught = {*last["new_classes"], *last.get("extended_classes", ())}
    same_start = lineage(earlier) == lineage(model_folder.read_manifest(source)["sessions"])
    return same_start and taught == {sample.label for sample in samples}


def _announce(state: State, samples: Sequence[Sample], images: Path, callback: Callback | None) -> None:
    sizes = Counter(sample.label for sample in samples)
    (_, most), (smallest, fewest) = sizes.most_common()[0], sizes.most_common()[-1]
    each = f"{most:,} a class" if most == fewest else f"{fewest:,} to {most:,} a class; {smallest} has the fewest"
    found = f"{counted(len(sizes), 'class', 'classes')} and {counted(len(samples), 'image')}"
    Reporter(callback, len(state.history), state.device).note(f"Found {found} in {images} ({each}).")


def _store(state: State, folder: Path, overwrite: bool) -> None:
    model_folder.save(state, folder, overwrite)
    model_folder.drop_checkpoint(folder)
