"""A classifier that keeps learning: the object that users hold, and the steps that it shares with the commands."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from PIL import Image
from torch import Tensor, nn

from ckpd_fast import runtime
from ckpd_fast.config.loading import load_config, override, with_recipe
from ckpd_fast.config.schema import FIXED_BY_BASE
from ckpd_fast.config.trees import differences
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.folders import labelled, unlabelled
from ckpd_fast.events import Callback
from ckpd_fast.files import PathLike
from ckpd_fast.inference import answers, confidence, scoring
from ckpd_fast.inference.scoring import Evaluation
from ckpd_fast.state import State, initial_state
from ckpd_fast.storage import model_folder
from ckpd_fast.storage.export import export
from ckpd_fast.storage.manifest import describe
from ckpd_fast.training import edits
from ckpd_fast.training.admission import check_names
from ckpd_fast.training.request import Request
from ckpd_fast.training.resuming import kept_for_caller
from ckpd_fast.training.session import run_session


class Learner:
    """Learns classes in sessions: a base session on many images, then any number of sessions on a few.

    Args:
        preset: A preset's name, or a TOML file.
        settings: Overrides under dotted keys, such as `{"base.epochs": 3, "runtime.device": "cpu"}`.

    Example:
        ```python
        import ckpd_fast as ckpd

        learner = ckpd.Learner("small", {"seed": 1})
        learner.learn("photos/first")
        learner.save("model")
        ```
    """

    _state: State

    def __init__(self, preset: PathLike = "small", settings: Mapping[str, Any] | None = None) -> None:
        self._state = new_state(preset, settings)

    @classmethod
    def _of(cls, state: State) -> Self:
        learner = cls.__new__(cls)
        learner._state = state
        return learner

    @classmethod
    def load(
        cls, folder: PathLike, settings: Mapping[str, Any] | None = None, *, recipe: PathLike | None = None
    ) -> Self:
        """Open a model folder. The model keeps the settings and the precision that it was stored with.

        Args:
            folder: What `save` or `ckpd train` wrote.
            settings: Changes to `seed`, `session.*`, `adapt.*` and `runtime.*`. `save` stores them with the model.
            recipe: A preset or a TOML file, whose `session.*` and `adapt.*` replace the model's own first.

        Example:
            ```python
            learner = ckpd.Learner.load("model")
            faster = ckpd.Learner.load("model", {"runtime.eval_precision": "int8"})
            ```
        """
        return cls._of(stored_state(Path(folder), settings, recipe=recipe))

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the scores: session by session, and sorted within each.

        Example:
            ```python
            print(learner.classes)
            ```
        """
        return self._state.classes

    @property
    def sessions(self) -> list[dict[str, Any]]:
        """A record of each session so far, with `new_classes`, `images`, `steps`, `layers`, `confusable` and more.

        Example:
            ```python
            print(learner.sessions[-1]["new_classes"])
            ```
        """
        return copy.deepcopy(self._state.history)

    @property
    def model(self) -> nn.Module:
        """Maps preprocessed images (batch, 3, S, S) in [0, 1] to scores (batch, classes).

        Example:
            ```python
            size = learner.info()["image_size"]
            scores = learner.model.cpu()(torch.rand(2, 3, size, size))
            ```
        """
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
        check: Any = None,
        max_drop: float | None = None,
        rehearse: Any = None,
        level: int | None = None,
        trust_labels: bool = False,
    ) -> dict[str, Any]:
        """Learn the classes in `data` and return the session's record. If it raises, the learner is as it was.

        Args:
            data: A folder of class folders, or `(image, label)` pairs such as a Dataset. An image is a path, a PIL
                image, an (H, W, C) array or a (C, H, W) tensor, uint8 or in [0, 1].
            class_names: Names for integer labels. By default the data set's `classes`, or else the numbers.
            callback: Called with a dict for each step, for progress, and for the finished session.
            checkpoint: A file that holds the state of training while the session runs. One that holds a stopped
                session is never replaced.
            resume: Continue from `checkpoint`, with the recipe that it holds. If the latest session already learned
                these images, do nothing.
            extend: Let `data` hold more images of known classes too. Otherwise a known name is an error.
            check: Held-out images of known classes, in any form that `data` takes. The session is refused with a
                `ValueError` if the accuracy of one of these classes falls by more than `max_drop`, beyond chance.
            max_drop: In percentage points. The default is 10.
            rehearse: Earlier images of known classes, in any form that `data` takes. The session trains on them
                beside the stored exemplars, and does not keep them.
            level: Where folders lie within folders, how deep the class folders are: 1 for those at the top.
            trust_labels: Learn the images even if their labels contradict what the model knows.

        Example:
            ```python
            record = learner.learn("photos/new", check="photos/held-out", rehearse="photos/first")
            print(record["confusable"])
            ```
        """
        known = self.classes
        request = Request(
            labelled(data, class_names, level, known),
            callback=callback,
            checkpoint=None if checkpoint is None else Path(checkpoint),
            resume=resume,
            extend=extend,
            check=None if check is None else labelled(check, class_names, level, known),
            max_drop=max_drop,
            rehearse=() if rehearse is None else labelled(rehearse, class_names, level, known),
            trust_labels=trust_labels,
        )
        with kept_for_caller(request.checkpoint, resume):
            self._state = run_session(self._state, request)
        return self.sessions[-1]

    def forget(self, names: str | Sequence[str]) -> None:
        """Remove classes, with their exemplars and statistics. What training put into the weights stays.

        The head is fitted again without them, so the other scores move a little. `save` then clears them from the
        folder's earlier version too.

        Example:
            ```python
            learner.forget(["fork", "jug"])
            ```
        """
        self._state = edits.forget(self._taught(), [names] if isinstance(names, str) else list(names))

    def rename(self, old: str, new: str) -> None:
        """Give the class `old` the name `new`.

        Example:
            ```python
            learner.rename("cup", "beaker")
            ```
        """
        self._state = edits.rename(self._taught(), old, new)

    def info(self) -> dict[str, Any]:
        """What `ckpd info --json` prints: `classes`, `images`, `sessions`, `backbone`, `bytes` and more.

        Example:
            ```python
            print(learner.info()["images"])  # how many images each class was learned from
            ```
        """
        state, model = self._state, self._state.classifier
        counts, exemplars = model.memory.counts.tolist(), model.memory.stored_images
        facts = describe(self.sessions, counts, exemplars, vars(model.backbone.spec), state.config.model_dump())
        return facts | {"bytes": sum(tensor.nbytes for tensor in model.state_dict().values())}

    def predict(
        self, images: Any, top_k: int = 1, *, probability: bool = False, unknown: bool = False, skip_bad: bool = False
    ) -> list[Any]:
        """A `Prediction(image, label, score)` for the `top_k` best classes of each image, best first.

        Args:
            images: A file, a folder, an image, a file's bytes or an open file; or any iterable of these, such as a
                (batch, C, H, W) tensor.
            top_k: How many classes to give for each image.
            probability: Add a fourth field, `probability`: how often such an answer is right for a known class.
            unknown: Give an image that fits no class a single prediction, whose label is empty.
            skip_bad: Name an image that cannot be read in a warning, and go on.

        Example:
            ```python
            for answer in learner.predict("photos/held-out", probability=True, unknown=True):
                print(answer.image, answer.label or "unknown", answer.probability)
            ```
        """
        return list(self.stream(images, top_k, probability=probability, unknown=unknown, skip_bad=skip_bad))

    def stream(
        self, images: Any, top_k: int = 1, *, probability: bool = False, unknown: bool = False, skip_bad: bool = False
    ) -> Iterator[Any]:
        """As `predict`, but one prediction at a time, in constant memory.

        Example:
            ```python
            for image, label, score in learner.stream("photos/held-out"):
                print(image, label)
            ```
        """
        if top_k < 1:
            raise ValueError(f"top_k: expected at least 1, got {top_k}")
        return answers.predictions(self._taught(), _samples(images), top_k, probability, unknown, skip_bad)

    def embed(self, images: Any) -> Tensor:
        """The features that the head scores: (images, width) in float32 on the CPU, in the order of `predict`.

        A later session that trains changes them. The `etf` head scores a whole map, which is flattened.

        Args:
            images: As for `predict`.

        Example:
            ```python
            features = learner.embed("photos/held-out")
            likeness = features @ features.T
            ```
        """
        return answers.features(self._state, _samples(images))

    def evaluate(self, data: Any, *, class_names: Sequence[str] | None = None) -> Evaluation:
        """Accuracy on labelled images: `accuracy`, `base_accuracy`, `novel_accuracy`, `per_class` and `confusion`.

        Args:
            data: As for `learn`. It may hold any of the known classes.
            class_names: As for `learn`.

        Example:
            ```python
            print(learner.evaluate("photos/held-out").accuracy)  # in percent
            ```
        """
        state = self._taught()
        return scoring.tally(state, *scoring.classify(state, labelled(data, class_names, known=state.classes)))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write the model folder atomically. Without `overwrite`, it may only replace an earlier state of itself.

        `ckpd undo` brings back the model that it replaced. The file `images-*.safetensors` holds a few training images
        of each class, for later sessions: leave it out when you pass the model on.

        Example:
            ```python
            learner.save("model")
            ```
        """
        store(self._taught(), Path(folder), overwrite)

    def export(self, folder: PathLike, *, onnx: bool = False) -> None:
        """Write the backbone in its library's format, and the whole classifier for use without this package.

        Args:
            folder: A new or empty folder.
            onnx: Also write the classifier and its confidence as ONNX files.

        Example:
            ```python
            learner.export("exported")
            ```
        """
        state = self._taught()
        fitted = confidence.for_answers(state)
        runtime.on_leader(lambda: export(state, fitted, Path(folder), onnx))

    def _taught(self) -> State:
        if not self._state.history:
            raise ValueError("the learner knows no classes yet; call learn first")
        return self._state


def _samples(images: Any) -> Iterator[Sample]:
    single = isinstance(images, str | os.PathLike | Image.Image | bytes | bytearray | memoryview)
    single = single or hasattr(images, "read") or getattr(images, "ndim", 4) < 4
    return unlabelled([images] if single else images)


def new_state(preset: PathLike, settings: Mapping[str, Any] | None) -> State:
    """A model with no classes yet."""
    config = load_config(str(preset), settings)
    check_names(config)
    return initial_state(config)


def stored_state(
    folder: Path, settings: Mapping[str, Any] | None, *, recipe: PathLike | None = None, scoring_only: bool = False
) -> State:
    """The model in `folder`, under changed settings. With `scoring_only` it opens sooner, and can only score."""
    state = model_folder.load(folder, "cpu", scoring_only)
    config = override(state.config if recipe is None else with_recipe(state.config, str(recipe)), settings or {})
    changed = differences(state.config.model_dump(), config.model_dump())
    if fixed := [key for key in changed if key.partition(".")[0] in FIXED_BY_BASE]:
        raise ValueError(f"settings: {', '.join(fixed)} cannot change after the base session")
    if any(key.startswith(("adapt.", "session.")) for key in changed):
        check_names(config)
    state.classifier.to(runtime.pick_device(config.runtime.device))
    # `kpd` decomposes anew when the settings that shaped its adapters change.
    reshaped = any(key.startswith("adapt.") and key not in ("adapt.dropout", "adapt.fixed_a") for key in changed)
    return replace(state, config=config, carried=None if reshaped else state.carried)


def store(state: State, folder: Path, overwrite: bool = False) -> None:
    """Save the model, and keep the one that it replaces for `ckpd undo`."""
    model_folder.save(state, folder, overwrite, edits.forget)
