"""The projector's selective blocks: four scan orders over a map of tokens, gated."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import ops

ORDERS = 4


class Signals(NamedTuple):
    """What the suppression and separation losses look at. Each is (batch, ..., features)."""

    gate: Tensor
    delta: Tensor
    b: Tensor
    c: Tensor


class SelectiveBlock(nn.Module):
    """(batch, H, W, width) to the same shape: LayerNorm(sum of four scans of x) · SiLU(z), with x, z = in_proj(input).

    Holds `sets` sets of scan parameters: projections of x to Δ, B and C, A = −exp(A_log), and the skip D.
    """

    def __init__(self, width: int, states: int, delta_rank: int, sets: int) -> None:
        super().__init__()
        self.splits = (delta_rank, states, states)
        self.in_proj = nn.Linear(width, 2 * width, bias=False)
        self.x_proj = nn.Linear(width, sets * sum(self.splits), bias=False)
        self.delta_proj = nn.Parameter(torch.empty(sets, width, delta_rank).uniform_(-1, 1) * delta_rank**-0.5)
        step = torch.empty(sets, width).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.delta_bias = nn.Parameter(step.expm1().log())
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(sets, width, 1))
        self.D = nn.Parameter(torch.ones(sets, width))
        self.norm = nn.LayerNorm(width)

    @torch.no_grad()
    def close_gate(self) -> None:
        """Zero the gate's half of the input projection, so that the block outputs zeros until it is trained."""
        self.in_proj.weight.chunk(2)[1].zero_()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Signals]:
        x, gate = self.in_proj(tokens).chunk(2, dim=-1)
        y, delta, b, c = self._scan(x)
        return self.norm(y) * F.silu(gate), Signals(gate, delta, b, c)

    def _select(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., width) to Δ before its bias, B and C, each (..., sets, features)."""
        low, b, c = self.x_proj(x).unflatten(-1, (len(self.D), -1)).split(self.splits, dim=-1)
        return torch.einsum("...kr,kdr->...kd", low, self.delta_proj), b, c

    def _scan(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        raise NotImplementedError


class SS2D(SelectiveBlock):
    """A 3×3 depthwise convolution, then one fused scan in which each order has its own parameters."""

    def __init__(self, width: int, states: int, delta_rank: int) -> None:
        super().__init__(width, states, delta_rank, sets=ORDERS)
        self.conv = nn.Conv2d(width, width, 3, padding=1, groups=width)

    def _scan(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = F.silu(self.conv(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        delta, b, c = self._select(x)
        return ops.selective_scan_2d(x, delta, -self.A_log.exp(), b, c, self.D, self.delta_bias), delta, b, c


class SSM(SelectiveBlock):
    """One 1-D Mamba block (causal convolution of width 4, then the scan), shared by the four orders."""

    def __init__(self, width: int, states: int, delta_rank: int) -> None:
        super().__init__(width, states, delta_rank, sets=1)
        self.conv_weight = nn.Parameter(torch.empty(width, 4).uniform_(-0.5, 0.5))
        self.conv_bias = nn.Parameter(torch.empty(width).uniform_(-0.5, 0.5))

    def _scan(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        height, width = x.shape[1:3]
        forwards = torch.stack([x.flatten(1, 2), x.transpose(1, 2).flatten(1, 2)], dim=1)
        sequences = torch.cat([forwards, forwards.flip(2)], dim=1).flatten(0, 1).mT
        u = ops.causal_conv1d(sequences, self.conv_weight, self.conv_bias, activation="silu")
        delta, b, c = (signal.squeeze(2) for signal in self._select(u.mT))
        a, bias = -self.A_log[0].exp(), self.delta_bias[0]
        y = ops.selective_scan(u, delta.mT, a, b.mT, c.mT, self.D[0], delta_bias=bias, delta_softplus=True)
        y, delta, b, c = (t.unflatten(0, (-1, ORDERS)) for t in (y.mT, delta, b, c))
        rows, columns = (y[:, :2] + y[:, 2:].flip(2)).unbind(1)
        return rows.unflatten(1, (height, width)) + columns.unflatten(1, (width, height)).transpose(1, 2), delta, b, c


BLOCKS: dict[str, type[SS2D] | type[SSM]] = {"ss2d": SS2D, "ssm": SSM}
