"""What a step minimises: the head's loss, distillation, and the terms that a config adds."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import Targets
from ckpd_fast.runtime import upload
from ckpd_fast.training.batches import Batch
from ckpd_fast.training.last_steps import LastSteps
from ckpd_fast.training.loss_terms import LOSS_TERMS, Rows
from ckpd_fast.training.views import Views


class Anchors:
    """Distillation: exemplars are held to the features that they had before the session."""

    def __init__(self, weight: float) -> None:
        self._items, self._features, self._weight = torch.zeros(0, dtype=torch.int64), torch.zeros(0), weight

    def lacking(self, items: Tensor) -> Tensor:
        return items[~torch.isin(items, self._items)]

    def add(self, items: Tensor, features: Tensor) -> None:
        self._items, order = torch.cat([self._items, items]).sort()
        self._features = torch.cat([self._features.to(features), features.flatten(1)])[upload(order, features.device)]

    @property
    def holds_any(self) -> bool:
        return bool(len(self._items))

    def of(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """For each item, its earlier feature and the weight of keeping it: 0 for the session's own images."""
        places = torch.searchsorted(self._items, items).clamp(max=len(self._items) - 1)
        device = self._features.device
        return self._features[upload(places, device)], upload(self._weight * (self._items[places] == items), device)


def _drift(features: Tensor, anchors: Tensor, weights: Tensor) -> Tensor:
    """Weight × ½ ‖feature − anchor‖² / ‖anchor‖², for each row."""
    return 0.5 * weights * (features.flatten(1) - anchors).square().sum(1) / anchors.square().sum(1).clamp(min=1e-12)


class Loaded(NamedTuple):
    """A piece of a batch on the device: the arguments of `Objective.forward`."""

    x: Tensor
    means: Tensor
    targets: Targets
    held: tuple[Tensor, Tensor] | None
    patches: Tensor | None
    places: Tensor | None


class Objective(nn.Module):
    """A step calls `load` and `forward` on each piece of its batch. Neither waits for a GPU."""

    def __init__(
        self,
        classifier: Classifier,
        views: Views,
        terms: Mapping[str, float],
        *,
        anchors: Anchors | None = None,
        last: LastSteps | None = None,
    ) -> None:
        super().__init__()
        self.classifier, self._views, self._anchors, self.last = classifier, views, anchors, last
        self._start, self._device = views.start, classifier.backbone.device
        self.terms = [(LOSS_TERMS.find("losses", name), weight) for name, weight in terms.items() if weight]

    def load(self, piece: Batch) -> Loaded:
        targets = Targets(*(upload(field, self._device) for field in piece.targets))
        held = self._anchors.of(piece.items) if self._anchors and self._anchors.holds_any else None
        patches = None if piece.patches is None else upload(piece.patches, self._device)
        x = self._views.drawn_inputs(piece.items, piece.draws, piece.targets.shares[:, 0])
        places = self.last.places(piece) if self.last else None
        return Loaded(x, upload(piece.means, self._device), targets, held, patches, places)

    def forward(
        self,
        x: Tensor,
        means: Tensor,
        targets: Targets,
        held: tuple[Tensor, Tensor] | None,
        patches: Tensor | None,
        places: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The sum of the rows' losses, and the sums that the head's `batch_loss` takes, if it has one."""
        backbone, start = self.classifier.backbone, self._start
        if patches is not None:
            start = max(start, 1)
            x = backbone.drop_patches(backbone.advance(x, self._start, start), patches)
        seen = self.classifier.summarise(x, start)
        if self.last and places is not None:
            self.last.add(places, seen)
        features = torch.cat([seen, self.classifier.memory.means[means]])
        losses, moments = self.classifier.head.row_losses(features, targets)
        if held:
            losses = losses + F.pad(_drift(seen, *held), (0, len(means)))
        for term, weight in self.terms:
            losses = losses + weight * term(Rows(features, targets, self.classifier)).expand_as(losses)
        return losses.sum(), moments
