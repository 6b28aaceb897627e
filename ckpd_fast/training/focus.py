"""Importance sampling within a batch: only the rows that the model gets wrong need a backward pass."""

import torch
from torch import Tensor

from ckpd_fast.runtime import upload

# Every row keeps some chance, which bounds its weight.
_FLOOR = 0.02


class Focus:
    """The share of each batch that gets a backward pass, and what the forward passes before it have seen.

    Those passes give each image's feature for nothing. Late in training it is close to the final one, and in a first
    epoch it comes from a model that has not learned from that image.
    """

    def __init__(self, share: float, first_step: int, images: int, width: int, device: torch.device) -> None:
        """With a `width` of 0, no feature is kept."""
        self.share, self.first_step = share, first_step
        self.features = torch.zeros(images, width, device=device)
        self.seen = torch.zeros(images, dtype=torch.bool)

    def see(self, images: Tensor, features: Tensor) -> None:
        if self.features.shape[1]:
            # An image can be in a batch twice, and which of two writes wins is not defined.
            rows = {image: row for row, image in enumerate(images.tolist())}
            places, latest = upload(torch.tensor([list(rows), list(rows.values())]), features.device)
            self.seen[list(rows)], self.features[places] = True, features[latest]


def sample_rows(losses: Tensor, count: int, offset: float) -> tuple[Tensor, Tensor]:
    """`count` distinct rows, and weights under which their mean gradient is, in expectation, that of all rows.

    Under cross-entropy a row's gradient grows as 1 − exp(−loss), and so does its chance. `offset` is uniform in [0, 1).
    """
    sizes = _FLOOR - (-losses.double().nan_to_num(1e9).clamp(min=0)).expm1()
    # The scale at which the chances, each capped at 1, add up to `count`.
    tails = sizes.sort().values.cumsum(0).flip(0)[:count]
    places = torch.arange(count, device=losses.device)
    chances = (sizes * ((count - places) / tails).max()).clamp(max=1)
    rows = torch.searchsorted(chances.cumsum(0), places.double() + offset, right=True)
    rows = rows.clamp(max=len(losses) - 1)
    return rows, (count / len(losses) / chances[rows]).float()
