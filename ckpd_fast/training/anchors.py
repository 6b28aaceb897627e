"""Distillation: the memory's images are held to the summaries that they had before the session."""

import torch
from torch import Tensor

from ckpd_fast.runtime import upload


class Anchors:
    def __init__(self, items: Tensor, summaries: Tensor, weight: float) -> None:
        """`summaries` are those of a feed's `items`, which ascend."""
        self._items, self._summaries, self._weight = items, summaries.flatten(1), weight

    def of(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """For each item, its earlier summary and the weight of keeping it: 0 for the session's own images."""
        places = torch.searchsorted(self._items, items).clamp(max=len(self._items) - 1)
        device = self._summaries.device
        return self._summaries[upload(places, device)], upload(self._weight * (self._items[places] == items), device)


def drift(summaries: Tensor, anchors: Tensor, weights: Tensor) -> Tensor:
    """Weight × ½ ‖summary − anchor‖² / ‖anchor‖², for each row."""
    return 0.5 * weights * (summaries.flatten(1) - anchors).square().sum(1) / anchors.square().sum(1).clamp(min=1e-12)
