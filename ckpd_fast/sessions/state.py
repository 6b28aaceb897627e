"""All that a learner knows between sessions."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ckpd_fast.adapt import Plan
from ckpd_fast.models import Backbone, load_backbone
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import EtfHead, Head, PrototypeHead
from ckpd_fast.sessions.batches import derive_seed
from ckpd_fast.sessions.settings import Config
from ckpd_fast.sessions.world import pick_device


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
    head: Head = (
        EtfHead(config.etf, backbone.grid, backbone.width)
        if config.head == "etf"
        else PrototypeHead(config.prototype, backbone.width)
    )
    return Classifier(backbone, head).requires_grad_(False).eval()


def initial_state(config: Config) -> State:
    settings, device = config.backbone, pick_device(config.runtime.device)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(config.base_seed, "weights"))
        backbone = load_backbone(settings.name, settings.image_size, settings.pretrained)
        if settings.crop:
            backbone.spec = replace(backbone.spec, crop_fraction=settings.crop)
        return State(config, assemble(backbone, config).to(device))
