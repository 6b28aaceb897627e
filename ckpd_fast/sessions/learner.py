"""A classifier that keeps learning."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from ckpd_fast._files import PathLike
from ckpd_fast._settings import differences
from ckpd_fast.data.folders import labelled, unlabelled
from ckpd_fast.data.images import Sample
from ckpd_fast.data.splits import by_class
from ckpd_fast.ops._selfcheck import guard
from ckpd_fast.sessions import scoring, store, world
from ckpd_fast.sessions.adaptation import check_adaptable
from ckpd_fast.sessions.config import load_config, override
from ckpd_fast.sessions.events import Callback, Reporter
from ckpd_fast.sessions.export import export
from ckpd_fast.sessions.images import decode_all, preprocessing
from ckpd_fast.sessions.scoring import Evaluation, Prediction
from ckpd_fast.sessions.session import run_session
from ckpd_fast.sessions.settings import FIXED_BY_BASE
from ckpd_fast.sessions.state import State, initial_state

MAX_CLASSES = 20_000


class Learner:
    """Learns classes in sessions: a base session on many images, then any number on a few.

    Args:
        preset: A preset's name, or a TOML file.
        settings: Overrides under dotted keys, such as `{"base.epochs": 3, "runtime.device": "cpu"}`.
    """

    _state: State

    def __init__(self, preset: PathLike = "small", settings: Mapping[str, Any] | None = None) -> None:
        self._state = initial_state(load_config(str(preset), settings))

    @classmethod
    def _of(cls, state: State) -> Self:
        learner = cls.__new__(cls)
        learner._state = state
        return learner

    @classmethod
    def load(cls, folder: PathLike, settings: Mapping[str, Any] | None = None) -> Self:
        """Open a model folder. `settings` may change `seed`, `session.*`, `adapt.*` and `runtime.*`."""
        state = world.on_leader(lambda: store.load(Path(folder)))
        config = override(state.config, settings or {})
        changed = differences(state.config.model_dump(), config.model_dump())
        if fixed := [key for key in changed if key.partition(".")[0] in FIXED_BY_BASE]:
            raise ValueError(f"settings: {', '.join(fixed)} cannot change after the base session")
        state.classifier.to(world.pick_device(config.runtime.device))
        return cls._of(replace(state, config=config))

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
    ) -> dict[str, Any]:
        """Learn the classes in `data` and return the session's record. If it raises, the learner is as it was.

        Args:
            data: A folder of class folders, or `(image, label)` pairs such as a Dataset. An image is a path, a PIL
                image, an (H, W, C) array or a (C, H, W) tensor, uint8 or in [0, 1].
            class_names: Names for integer labels. By default the data set's `classes`, or else the numbers.
            callback: Called with a dict for each step, for progress, and for the finished session.
            checkpoint: A file that holds the state of training while the session runs.
            resume: Continue from `checkpoint`. If the latest session already learned these images, do nothing.
        """
        state = self._state
        groups = by_class(labelled(data, class_names))
        known = [name for name in state.classes if name in groups]
        finished = resume and bool(state.history) and list(groups) == state.history[-1]["new_classes"]
        if known and not finished:
            raise _already_learned(known)
        if len(state.classes) + len(groups) > MAX_CLASSES:
            raise ValueError(f"{len(state.classes) + len(groups):,} classes is over the limit of {MAX_CLASSES:,}")
        check_adaptable(state.classifier.backbone, state.config.adapt)
        guard(state.device)

        reporter = Reporter(callback, len(state.history), state.device)
        samples = [sample for group in groups.values() for sample in group]
        prepare, budget = preprocessing(state.classifier.backbone), state.config.runtime.cache_mb << 20
        images = decode_all(samples, [*state.classes, *groups], prepare, budget, reporter)
        if finished:
            if images.digest != state.history[-1]["digest"]:
                raise _already_learned(known)
            return self.sessions[-1]
        path = None if checkpoint is None else Path(checkpoint)
        after = run_session(state, images, list(groups), reporter, path, resume)
        reporter.emit("session", **copy.deepcopy(after.history[-1]))
        self._state = after
        return self.sessions[-1]

    def predict(self, images: Any, top_k: int = 1) -> list[Prediction]:
        """The `top_k` best classes of each image, best first, image after image.

        `images` is a file, a folder or an image, or any iterable of these, such as a (batch, C, H, W) tensor.
        """
        if top_k < 1:
            raise ValueError(f"top_k: expected at least 1, got {top_k}")
        single = isinstance(images, str | Path | Image.Image) or getattr(images, "ndim", 4) < 4
        samples, classes = unlabelled([images] if single else images), self.classes
        predictions = []
        for chunk, scores in self._scores(samples, world.chunks(len(samples), self._chunk)):
            values, numbers = (part.tolist() for part in scores.topk(min(top_k, len(classes))))
            for sample, row, best in zip(samples[chunk], values, numbers, strict=True):
                predictions += [Prediction(sample.name, classes[n], v) for v, n in zip(row, best, strict=True)]
        return predictions

    def evaluate(self, data: Any, *, class_names: Sequence[str] | None = None) -> Evaluation:
        """Accuracy on `data`, which is as for `learn`. It may hold any of the known classes."""
        self._require_classes()
        samples = labelled(data, class_names)
        numbers = {name: number for number, name in enumerate(self.classes)}
        if unknown := sorted({sample.label for sample in samples} - set(numbers)):
            raise ValueError(f"the model has not learned the class {', '.join(map(repr, unknown))}")
        predicted = torch.zeros(len(samples), dtype=torch.int64, device=self._state.device)
        for chunk, scores in self._scores(samples, world.my_chunks(len(samples), self._chunk)):
            predicted[chunk] = scores.argmax(1)
        truth = torch.tensor([numbers[sample.label] for sample in samples])
        return scoring.tally(truth, world.add_up(predicted), self.classes, self._state.classifier.head.base_classes)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write the model folder atomically. Without `overwrite`, it may only replace an earlier state of itself."""
        self._require_classes()
        world.on_leader(lambda: store.save(self._state, Path(folder), overwrite))

    def export(self, folder: PathLike, *, onnx: bool = False) -> None:
        """Write the backbone in its library's format, and the whole classifier for use without this package."""
        self._require_classes()
        world.on_leader(lambda: export(self._state, Path(folder), onnx))

    @property
    def _chunk(self) -> int:
        return self._state.config.runtime.micro_batch

    def _scores(self, samples: list[Sample], chunks: list[slice]) -> Iterator[tuple[slice, Tensor]]:
        self._require_classes()
        state = self._state
        guard(state.device)
        prepare = preprocessing(state.classifier.backbone)
        for chunk in chunks:
            yield chunk, scoring.score(state, scoring.summarise(state, prepare.batch(samples[chunk])))

    def _require_classes(self) -> None:
        if not self._state.history:
            raise ValueError("the learner knows no classes yet; call learn first")


def _already_learned(names: list[str]) -> ValueError:
    return ValueError(f"the model has already learned the class {', '.join(map(repr, names))}")
