"""All that a learner knows between sessions."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ckpd_fast.adapt import Plan
from ckpd_fast.config.schema import Config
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


def initial_state(config: Config) -> State:
    settings, device = config.backbone, pick_device(config.runtime.device)
    with seeded(config.base_seed, "weights"):
        backbone = load_backbone(settings.name, settings.image_size, settings.pretrained)
        if settings.crop:
            rule = (backbone.spec.crop_rule or "floor").removeprefix("squash ")
            backbone.spec = replace(backbone.spec, crop_fraction=settings.crop, crop_rule=rule)
        return State(config, assemble(backbone, config).to(device))


def lineage(history: list[dict[str, Any]]) -> list[str]:
    """The names of all that has happened to a model: each session, then the edits that followed it."""
    return [name for record in history for name in (record["id"], *record.get("edits", ()))]
