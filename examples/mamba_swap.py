"""A Mamba mixer written for mamba-ssm, on our kernels. Only the two imports differ, and it now runs on a CPU too."""

import torch
from torch import Tensor, nn

from ckpd_fast import ops
from ckpd_fast.ops import causal_conv1d as causal_conv1d_fn  # was: from causal_conv1d import causal_conv1d_fn
from ckpd_fast.ops import selective_scan as selective_scan_fn  # was: from mamba_ssm import selective_scan_fn


class Mixer(nn.Module):
    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        self.splits = (width, states, states)
        self.expand = nn.Linear(width, 2 * width)
        self.select = nn.Linear(width, sum(self.splits))
        self.taps = nn.Parameter(torch.randn(width, 4) / 2)
        self.log_rates = nn.Parameter(torch.randn(width, states))
        self.skip = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        x, z = self.expand(tokens).mT.chunk(2, dim=1)
        x = causal_conv1d_fn(x, self.taps, activation="silu")
        delta, B, C = self.select(x.mT).mT.split(self.splits, dim=1)
        return selective_scan_fn(x, delta, -self.log_rates.exp(), B, C, self.skip, z=z, delta_softplus=True).mT


device = "cuda" if torch.cuda.is_available() else "cpu"
mixer, tokens = Mixer(64, 16).to(device), torch.randn(2, 128, 64, device=device)
y = mixer(tokens)
y.sum().backward()
print(ops.last_choices())

with ops.reference_only():
    difference = (mixer(tokens) - y).abs().max().item()
print(f"largest difference from plain PyTorch: {difference:.1e}")
