"""One session on a model folder, which holds the last good model whenever the process stops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckpd_fast.data.folders import class_folders
from ckpd_fast.sessions import store, world
from ckpd_fast.sessions.events import Callback
from ckpd_fast.sessions.learner import Learner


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
    with store.claimed(folder):
        finished, begun = world.on_leader(lambda: (store.holds_model(folder), (folder / store.CHECKPOINT).exists()))
        if finished and not (resume or overwrite):
            raise FileExistsError(f"{folder} already holds a model; add classes with `ckpd learn`, or pass --overwrite")
        if begun and not (resume or overwrite):
            raise FileExistsError(f"{folder} holds a training that was stopped; pass --resume or --overwrite")
        if finished and not overwrite:
            learner = Learner.load(folder, settings)
            if {sample.label for sample in samples} != set(learner.classes):
                raise FileExistsError(f"{folder} holds a model of other classes; pass --overwrite to replace it")
        return _teach(learner, samples, folder, resume, overwrite, callback)


def learn(
    images: Path, folder: Path, settings: Mapping[str, Any], *, resume: bool, callback: Callback | None
) -> Learner:
    """One more session, in place."""
    samples = class_folders(images)
    world.on_leader(lambda: store.read_manifest(folder))  # before the lock, which would create a mistyped folder
    with store.claimed(folder):
        return _teach(Learner.load(folder, settings), samples, folder, resume, False, callback)


def _teach(
    learner: Learner, samples: Any, folder: Path, resume: bool, overwrite: bool, callback: Callback | None
) -> Learner:
    checkpoint = folder / store.CHECKPOINT
    learner.learn(samples, callback=callback, checkpoint=checkpoint, resume=resume)
    learner.save(folder, overwrite=overwrite)
    world.on_leader(lambda: checkpoint.unlink(missing_ok=True))
    return learner
