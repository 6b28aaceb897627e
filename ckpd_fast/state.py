"""All that a learner knows between sessions."""

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ckpd_fast import budget
from ckpd_fast.adapt import Plan
from ckpd_fast.config.schema import Config
from ckpd_fast.data.decoding import Sample
from ckpd_fast.models import Backbone, load_backbone
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import HEADS
from ckpd_fast.runtime import pick_device
from ckpd_fast.seeds import seeded


@dataclass(frozen=True)
class State:
    config: Config
    classifier: Classifier
    history: list[dict[str, Any]] = field(default_factory=list)
    """One record for each session, as JSON."""
    carried: Plan | None = None
    """The adapters that `kpd` goes on training."""
    released_config: dict[str, Any] | None = None
    """The settings as an earlier release stored them, by which it named its sessions."""

    @property
    def classes(self) -> list[str]:
        return [name for record in self.history for name in record["new_classes"]]

    @property
    def device(self) -> torch.device:
        return self.classifier.backbone.device


def assemble(backbone: Backbone, config: Config) -> Classifier:
    """A classifier with no classes yet."""
    head = HEADS.find("head", config.head)(config, backbone.grid, backbone.width)
    return Classifier(backbone, head).requires_grad_(False).eval()


def initial_state(config: Config, name: str = budget.SMALL, size: int | None = budget.LOW) -> State:
    """`name` and `size` stand for settings of `"auto"`, until `suited` has seen the images."""
    settings, device = config.backbone, pick_device(config.runtime.device)
    with seeded(config.base_seed, "weights"):
        side = size if settings.image_size == "auto" else settings.image_size
        backbone = load_backbone(name if settings.name == "auto" else settings.name, side, settings.pretrained)
        if settings.crop == "whole":
            backbone.spec = replace(backbone.spec, crop_fraction=None, crop_rule=None)
        elif settings.crop:
            rule = (backbone.spec.crop_rule or "floor").removeprefix("squash ")
            backbone.spec = replace(backbone.spec, crop_fraction=settings.crop, crop_rule=rule)
        return State(config, assemble(backbone, config).to(device))


def chooses(state: State) -> bool:
    """Whether the backbone or the image size is still to be chosen."""
    return not state.history and "auto" in (state.config.backbone.name, state.config.backbone.image_size)


def suited(state: State, samples: Sequence[Sample]) -> State:
    """Before the base session: the state with the backbone and the image size that suit these images."""
    if not (chooses(state) and samples):
        return state
    (name, size), spec = budget.choose(state.config, samples), state.classifier.backbone.spec
    return state if (name, size) == (spec.name, spec.image_size) else initial_state(state.config, name, size)


def lineage(history: list[dict[str, Any]]) -> list[str]:
    """The names of all that has happened to a model: each session, then the edits that followed it."""
    return [name for record in history for name in (record["id"], *record.get("edits", ()))]


def with_edit(history: list[dict[str, Any]], command: str) -> list[dict[str, Any]]:
    """Each edit gets a name that starts with its command, so that a learner opened earlier cannot undo it by saving."""
    *earlier, last = history
    return [*earlier, last | {"edits": [*last.get("edits", ()), f"{command} {uuid.uuid4().hex[:16]}"]}]


def class_places(record: dict[str, Any]) -> dict[str, int]:
    """Where each of a session's classes stood among those that it learned. Renaming and forgetting keep that."""
    gone = set(record.get("forgotten", ()))
    return dict(zip(record["new_classes"], (place for place in itertools.count() if place not in gone), strict=False))


def forgotten_since(earlier: list[dict[str, Any]], later: list[dict[str, Any]]) -> list[str]:
    """The classes of an `earlier` history, under their names then, that a `later` one has forgotten."""
    gone = {record["id"]: set(record.get("forgotten", ())) for record in later}
    return [
        name
        for record in earlier
        for name, place in class_places(record).items()
        if place in gone.get(record["id"], ())
    ]
