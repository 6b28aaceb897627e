"""The features that a session's last steps compute. They spare its class means most of a pass over the images."""

import math

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.training.batches import Batch, Batches

# From this share of the steps on, the cosine schedule moves the weights by under 1% of their whole way.
_SETTLED = 0.85


class LastSteps:
    """For images without augmentation, in the steps that see all their patches."""

    def __init__(self, batches: Batches, steps: int, most: int, like: Tensor) -> None:
        """It takes at most `most` of the `steps`. `like` is a feature."""
        self.first = max(math.ceil(_SETTLED * steps), steps - most)
        self._items = batches.items(steps, self.first)
        self._sums, self._counts = like.new_zeros(len(self._items), len(like)), like.new_zeros(len(self._items))

    def places(self, piece: Batch) -> Tensor | None:
        """What `add` takes for the rows of this piece, if they count."""
        counts = piece.step >= self.first and piece.patches is None
        return runtime.upload(torch.searchsorted(self._items, piece.items), self._sums.device) if counts else None

    def add(self, places: Tensor, features: Tensor) -> None:
        """It works in place, so a CUDA graph can record it."""
        self._sums.index_add_(0, places, features.detach().to(self._sums))
        self._counts.index_add_(0, places, self._counts.new_ones(len(places)))

    def found(self) -> tuple[Tensor, Tensor]:
        """The items that any rank has seen, and their features."""
        sums, counts = runtime.add_up(self._sums), runtime.add_up(self._counts)
        return self._items[counts.cpu() > 0], (sums / counts[:, None])[counts > 0]
