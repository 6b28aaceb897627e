"""The three-branch projector of Mamba-FSCIL."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from ckpd_fast.models.selective import BLOCKS, Signals


@dataclass(frozen=True)
class ProjectorShape:
    grid: int
    channels: int
    hidden: int
    width: int
    block: str
    states: int
    delta_rank: int


class Branch(nn.Module):
    """A per-token MLP, a position embedding, a selective block, and the mean over tokens."""

    def __init__(self, shape: ProjectorShape) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for features in (shape.channels, shape.hidden):
            whole_map = nn.LayerNorm([shape.grid, shape.grid, shape.hidden])
            layers += [nn.Linear(features, shape.hidden), whole_map, nn.LeakyReLU(0.1)]
        self.mlp = nn.Sequential(*layers, nn.Linear(shape.hidden, shape.width, bias=False))
        self.position = nn.Parameter(0.02 * torch.randn(shape.grid, shape.grid, shape.width))
        self.block = BLOCKS[shape.block](shape.width, shape.states, shape.delta_rank)

    def forward(self, maps: Tensor) -> tuple[Tensor, Signals]:
        tokens, signals = self.block(self.mlp(maps) + self.position)
        return tokens.mean((1, 2)), signals


class Projector(nn.Module):
    """Feature maps (batch, grid, grid, channels) to (batch, width): identity + base + incremental branch."""

    def __init__(self, shape: ProjectorShape) -> None:
        super().__init__()
        self.shape = shape
        self.identity = nn.Linear(shape.channels, shape.width, bias=False)
        self.base = Branch(shape)
        self.incremental: Branch | None = None

    def add_incremental_branch(self) -> None:
        """Its gate starts closed, so no output changes."""
        self.incremental = Branch(self.shape).to(self.identity.weight.device)
        self.incremental.block.close_gate()

    def readers(self) -> list[nn.Linear]:
        """The layers that take the maps in the base session."""
        return [self.identity, cast(nn.Linear, self.base.mlp[0])]

    def forward(self, maps: Tensor) -> tuple[Tensor, Signals | None]:
        """The features, and the incremental branch's signals once it exists."""
        features = self.identity(maps.mean((1, 2))) + self.base(maps)[0]
        if self.incremental is None:
            return features, None
        extra, signals = self.incremental(maps)
        return features + extra, signals
