"""Sessions and edits on a model folder, which holds the last good model whenever the process stops."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckpd_fast import runtime
from ckpd_fast.config.schema import FIXED_BY_BASE
from ckpd_fast.config.trees import differences
from ckpd_fast.data.folders import class_folders
from ckpd_fast.events import Callback
from ckpd_fast.learner import Learner
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.resume import continues


def train(
    images: Path,
    folder: Path,
    preset: str,
    settings: Mapping[str, Any],
    *,
    resume: bool,
    overwrite: bool,
    callback: Callback | None,
) -> Learner:
    """The base session on class folders. An earlier model in `folder` stays until the new one is whole."""
    samples = class_folders(images)
    learner = Learner(preset, settings)
    with model_folder.claimed(folder):
        going_on = continues(folder, resume=resume, overwrite=overwrite)
        finished, begun = runtime.on_leader(
            lambda: (model_folder.holds_model(folder), model_folder.holds_checkpoint(folder))
        )
        # A checkpoint beside a finished model is that of its replacement, or else is refused as another session's.
        if going_on and finished and not (begun or overwrite):
            wanted, learner = learner._state.config, Learner.load(folder, settings)
            if {sample.label for sample in samples} != set(learner.classes):
                raise FileExistsError(f"{folder} holds a model of other classes; pass --overwrite to replace it")
            changed = differences(learner._state.config.model_dump(), wanted.model_dump())
            if changed := [key for key in changed if key.partition(".")[0] in FIXED_BY_BASE]:
                raise FileExistsError(
                    f"{folder} holds a model that differs in {', '.join(changed)}; pass --overwrite to replace it"
                )
        return _teach(learner, samples, folder, resume, overwrite or begun, callback)


def learn(
    images: Path,
    folder: Path,
    settings: Mapping[str, Any],
    *,
    resume: bool,
    callback: Callback | None,
    extend: bool = False,
    out: Path | None = None,
    recipe: str | None = None,
) -> Learner:
    """One more session, in place or into `out`."""
    samples = class_folders(images)
    # Before the lock, which would create a mistyped folder.
    runtime.on_leader(lambda: model_folder.read_manifest(folder))
    out = folder if out is None or out.resolve() == folder.resolve() else out
    with model_folder.claimed(out):
        done = out != folder and runtime.on_leader(lambda: model_folder.holds_model(out))
        if done and not resume:
            raise FileExistsError(f"{out} already holds a model; pass another --out, or learn into it in place")
        return _teach(Learner.load(folder, settings, recipe=recipe), samples, out, resume, False, callback, extend)


@contextmanager
def editing(folder: Path) -> Iterator[Learner]:
    """The model, which is saved when the block ends without an error."""
    model_folder.read_manifest(folder)
    with model_folder.claimed(folder):
        yield (learner := Learner.load(folder, {"runtime.device": "cpu"}))
        learner.save(folder)


def for_scoring(folder: Path, settings: Mapping[str, Any]) -> Learner:
    """A learner that opens sooner than `Learner.load`'s, and can only predict and evaluate."""
    return Learner._opened(model_folder.load(folder, "cpu", scoring_only=True), settings)


def _teach(
    learner: Learner,
    samples: Any,
    folder: Path,
    resume: bool,
    overwrite: bool,
    callback: Callback | None,
    extend: bool = False,
) -> Learner:
    learner.learn(samples, callback=callback, checkpoint=folder / model_folder.CHECKPOINT, resume=resume, extend=extend)
    learner.save(folder, overwrite=overwrite)
    model_folder.drop_checkpoint(folder)
    return learner
