"""The DR loss, and Mamba-FSCIL's suppression and separation losses.

The last two compare the base rows of a batch with its novel rows. They are written over `moments`, sums that add up
across devices and accumulation steps, so that splitting a batch does not change them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.models.selective import Signals


def dot_regression(cosines: Tensor) -> Tensor:
    """The paper's ½ (êᵀf̂ − 1)²."""
    return 0.5 * (cosines - 1).square()


def signal_moments(signals: Signals, novel: Tensor) -> Tensor:
    """Sums over the base rows and over the novel rows, (2, 2 + features): gate elements, gate², then Δ, B and C."""
    gate = signals.gate.float().flatten(1)
    elements = gate.new_full((len(gate), 1), gate.shape[1])
    means = [signal.float().flatten(1, -2).mean(1) for signal in (signals.delta, signals.b, signals.c)]
    rows = torch.cat([elements, gate.square().sum(1, keepdim=True), *means], dim=1)
    return (torch.stack([~novel, novel])[:, :, None] * rows).sum(1)


def suppression(moments: Tensor) -> Tensor:
    """‖z‖ over its element count, for the base and for the novel rows: (2,). A group with no rows gives 0."""
    elements, squares = moments[:, 0], moments[:, 1]
    # The gate starts at exactly zero, where the square root has no derivative.
    return (squares + 1e-12).sqrt() / elements.clamp(min=1) * (elements > 0)


def separation(moments: Tensor, width: int, states: int) -> Tensor:
    """The sum over Δ, B and C of |cos(base mean, novel mean)|; 0 unless the batch has rows of both groups."""
    parts = moments[:, 2:].split((width, states, states), dim=1)
    cosines = torch.stack([F.cosine_similarity(part[0], part[1], dim=0) for part in parts])
    return cosines.abs().sum() * (moments[:, 0].min() > 0)
