"""What a step minimises: the head's loss, distillation, and the terms that a config adds."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import runtime
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.models.heads import Targets
from ckpd_fast.runtime import upload
from ckpd_fast.training.batches import Batch
from ckpd_fast.training.focus import Focus, sample_rows
from ckpd_fast.training.loss_terms import LOSS_TERMS, Rows
from ckpd_fast.training.views import Views


class Anchors:
    """Distillation: exemplars are held to the features that they had before the session."""

    def __init__(self, items: Tensor, features: Tensor, weight: float) -> None:
        """`features` are those of `items`, which ascend."""
        self._items, self._features, self._weight = items, features.flatten(1), weight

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
    weights: Tensor | None
    held: tuple[Tensor, Tensor] | None
    patches: Tensor | None


class Objective(nn.Module):
    """A step calls `narrow` on its batch, and then `load` and `forward` on each piece. None waits for a GPU."""

    def __init__(
        self,
        classifier: Classifier,
        views: Views,
        terms: Mapping[str, float],
        *,
        anchors: Anchors | None = None,
        focus: Focus | None = None,
    ) -> None:
        super().__init__()
        self.classifier, self._views, self._anchors, self._focus = classifier, views, anchors, focus
        self._start, self._device = views.start, classifier.backbone.device
        self.terms = [(LOSS_TERMS.find("losses", name), weight) for name, weight in terms.items() if weight]

    @property
    def kept(self) -> tuple[Tensor, ...]:
        """What the steps change besides parameters, which a checkpoint has to hold."""
        return (self._focus.features, self._focus.seen) if self._focus else ()

    def narrow(self, batch: Batch) -> Batch:
        """The rows that get a backward pass. They are drawn from the whole batch, alike on any number of devices."""
        if not (self._focus and batch.step >= self._focus.first_step):
            return batch
        head, views = self.classifier.head, self._views
        features = torch.zeros(len(batch), *head.summary_shape, device=self._device)
        for chunk in runtime.my_chunks(len(batch), views.chunk_size):
            features[chunk] = views.features_of(self._inputs(batch.part(chunk, slice(0))))
        with views.inference():
            targets = Targets(*(upload(field, self._device) for field in batch.targets))
            losses = head.row_losses(runtime.add_up(features), targets)[0]
        self._focus.see(views.image(batch.items), features)
        count, offset = math.ceil(self._focus.share * len(batch)), float(batch.draws[0, -1] * 4096 % 1)
        rows, weights = sample_rows(losses, count, offset)
        return replace(batch, picks=rows, weights=weights)

    def load(self, piece: Batch) -> Loaded:
        targets = Targets(*(upload(field, self._device)[piece.counted] for field in piece.targets))
        held = self._anchors.of(piece.items) if self._anchors else None
        patches = None if piece.patches is None else upload(piece.patches, self._device)[piece.counted]
        return Loaded(self._inputs(piece), upload(piece.means, self._device), targets, piece.weights, held, patches)

    def forward(
        self,
        x: Tensor,
        means: Tensor,
        targets: Targets,
        weights: Tensor | None,
        held: tuple[Tensor, Tensor] | None,
        patches: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The sum of the rows' losses, and the sums that the head's `batch_loss` takes, if it has one."""
        backbone, start = self.classifier.backbone, self._start
        if patches is not None:
            start = max(start, 1)
            x = backbone.drop_patches(backbone.advance(x, self._start, start), patches)
        seen = self.classifier.summarise(x, start)
        features = torch.cat([seen, self.classifier.memory.means[means]])
        losses, moments = self.classifier.head.row_losses(features, targets)
        if held:
            losses = losses + F.pad(_drift(seen, *held), (0, len(means)))
        for term, weight in self.terms:
            losses = losses + weight * term(Rows(features, targets, self.classifier)).expand_as(losses)
        return (losses if weights is None else losses * weights).sum(), moments

    def _inputs(self, piece: Batch) -> Tensor:
        return self._views.drawn_inputs(piece.items, piece.draws, piece.targets.shares[:, 0], piece.counted)
