"""A classifier that keeps learning."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import nn

from ckpd_fast import runtime
from ckpd_fast.config.loading import load_config, override
from ckpd_fast.config.schema import FIXED_BY_BASE
from ckpd_fast.config.trees import differences, flatten
from ckpd_fast.data.folders import labelled, unlabelled
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.files import PathLike
from ckpd_fast.inference import scoring
from ckpd_fast.inference.answers import answers
from ckpd_fast.inference.scoring import Evaluation
from ckpd_fast.state import State, initial_state
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.export import export
from ckpd_fast.storage.manifest import describe
from ckpd_fast.training import edits, session
from ckpd_fast.training.admission import check_names


class Learner:
    """Learns classes in sessions: a base session on many images, then any number on a few.

    Args:
        preset: A preset's name, or a TOML file.
        settings: Overrides under dotted keys, such as `{"base.epochs": 3, "runtime.device": "cpu"}`.
    """

    _state: State

    def __init__(self, preset: PathLike = "small", settings: Mapping[str, Any] | None = None) -> None:
        config = load_config(str(preset), settings)
        check_names(config)
        self._state = initial_state(config)

    @classmethod
    def _of(cls, state: State) -> Self:
        learner = cls.__new__(cls)
        learner._state = state
        return learner

    @classmethod
    def load(
        cls, folder: PathLike, settings: Mapping[str, Any] | None = None, *, recipe: PathLike | None = None
    ) -> Self:
        """Open a model folder. `settings` may change `seed`, `session.*`, `adapt.*` and `runtime.*`.

        `recipe` is a preset or a TOML file, whose `session.*` and `adapt.*` replace the model's own first.
        """
        if recipe is not None:
            settings = flatten(load_config(str(recipe)).model_dump(include={"session", "adapt"})) | dict(settings or {})
        return cls._opened(model_folder.load(Path(folder), "cpu"), settings)

    @classmethod
    def _opened(cls, state: State, settings: Mapping[str, Any] | None) -> Self:
        config = override(state.config, settings or {})
        changed = differences(state.config.model_dump(), config.model_dump())
        if fixed := [key for key in changed if key.partition(".")[0] in FIXED_BY_BASE]:
            raise ValueError(f"settings: {', '.join(fixed)} cannot change after the base session")
        if any(key.startswith(("adapt.", "session.")) for key in changed):
            check_names(config)
        state.classifier.to(runtime.pick_device(config.runtime.device))
        # `kpd` decomposes anew when the settings that shaped its adapters change.
        reshaped = any(key.startswith("adapt.") and key not in ("adapt.dropout", "adapt.fixed_a") for key in changed)
        return cls._of(replace(state, config=config, carried=None if reshaped else state.carried))

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the scores: session by session, and sorted within each."""
        return self._state.classes

    @property
    def sessions(self) -> list[dict[str, Any]]:
        """A record of each session so far: `new_classes`, `images`, `steps`, `layers`, `scores`, `stages`."""
        return copy.deepcopy(self._state.history)

    @property
    def model(self) -> nn.Module:
        """Maps preprocessed images (batch, 3, S, S) in [0, 1] to scores (batch, classes)."""
        return self._state.classifier

    def learn(
        self,
        data: Any,
        *,
        class_names: Sequence[str] | None = None,
        callback: Callback | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        extend: bool = False,
    ) -> dict[str, Any]:
        """Learn the classes in `data` and return the session's record. If it raises, the learner is as it was.

        Args:
            data: A folder of class folders, or `(image, label)` pairs such as a Dataset. An image is a path, a PIL
                image, an (H, W, C) array or a (C, H, W) tensor, uint8 or in [0, 1].
            class_names: Names for integer labels. By default the data set's `classes`, or else the numbers.
            callback: Called with a dict for each step, for progress, and for the finished session.
            checkpoint: A file that holds the state of training while the session runs.
            resume: Continue from `checkpoint`. If the latest session already learned these images, do nothing.
            extend: Let `data` hold more images of known classes too. Otherwise a known name is an error.
        """
        path = None if checkpoint is None else Path(checkpoint)
        self._state = session.learn(self._state, labelled(data, class_names), callback, path, resume, extend)
        return self.sessions[-1]

    def forget(self, names: str | Sequence[str]) -> None:
        """Remove classes, with their stored images and statistics. What training put into the backbone stays."""
        self._require_classes()
        self._state = edits.forget(self._state, [names] if isinstance(names, str) else list(names))

    def rename(self, old: str, new: str) -> None:
        self._require_classes()
        self._state = edits.rename(self._state, old, new)

    def info(self) -> dict[str, Any]:
        """What `ckpd info --json` prints: `classes`, `images`, `sessions`, `backbone`, `bytes` and more."""
        state, model = self._state, self._state.classifier
        facts = describe(
            self.sessions, model.memory.counts.tolist(), vars(model.backbone.spec), state.config.model_dump()
        )
        return facts | {"bytes": sum(tensor.nbytes for tensor in model.state_dict().values())}

    def predict(
        self, images: Any, top_k: int = 1, *, probability: bool = False, unknown: bool = False, skip_bad: bool = False
    ) -> list[Any]:
        """A `Prediction(image, label, score)` for the `top_k` best classes of each image, best first.

        Args:
            images: A file, a folder, an image, a file's bytes or an open file; or any iterable of these, such as a
                (batch, C, H, W) tensor.
            probability: Add a fourth field, the calibrated `probability`.
            unknown: Give an image that fits no class a single prediction, whose label is empty.
            skip_bad: Name an image that cannot be read in a warning, and go on.
        """
        return list(self.stream(images, top_k, probability=probability, unknown=unknown, skip_bad=skip_bad))

    def stream(
        self, images: Any, top_k: int = 1, *, probability: bool = False, unknown: bool = False, skip_bad: bool = False
    ) -> Iterator[Any]:
        """As `predict`, one prediction at a time, in constant memory."""
        if top_k < 1:
            raise ValueError(f"top_k: expected at least 1, got {top_k}")
        self._require_classes()
        single = isinstance(images, str | os.PathLike | Image.Image | bytes | bytearray | memoryview)
        single = single or hasattr(images, "read") or getattr(images, "ndim", 4) < 4
        return answers(self._state, unlabelled([images] if single else images), top_k, probability, unknown, skip_bad)

    def evaluate(self, data: Any, *, class_names: Sequence[str] | None = None) -> Evaluation:
        """Accuracy on `data`, which is as for `learn`. It may hold any of the known classes."""
        self._require_classes()
        samples = labelled(data, class_names)
        numbers = {name: number for number, name in enumerate(self.classes)}
        if unknown := sorted({sample.label for sample in samples} - set(numbers)):
            raise ValueError(f"the model has not learned the class {', '.join(map(repr, unknown))}")
        truth, prepare = (
            torch.tensor([numbers[sample.label] for sample in samples]),
            self._state.classifier.backbone.preprocess,
        )
        silent = Reporter(None, len(self._state.history), self._state.device)
        return scoring.evaluate(self._state, lambda chunk: prepare.batch(samples[chunk]), truth, silent)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write the model folder atomically. Without `overwrite`, it may only replace an earlier state of itself."""
        self._require_classes()
        model_folder.save(self._state, Path(folder), overwrite)

    def export(self, folder: PathLike, *, onnx: bool = False) -> None:
        """Write the backbone in its library's format, and the whole classifier for use without this package."""
        self._require_classes()
        runtime.on_leader(lambda: export(self._state, Path(folder), onnx))

    def _require_classes(self) -> None:
        if not self._state.history:
            raise ValueError("the learner knows no classes yet; call learn first")
