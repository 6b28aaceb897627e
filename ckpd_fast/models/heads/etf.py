"""The paper's head: the Mamba projector, then cosines to a fixed simplex equiangular tight frame."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.config.schema import EtfSettings
from ckpd_fast.models import losses
from ckpd_fast.models.heads.head import Head, Targets
from ckpd_fast.models.projector import Projector, ProjectorShape


def simplex(vertices: int, width: int) -> Tensor:
    """K unit rows (K, width) with cosine −1/(K−1) between any two: √(K/(K−1)) (I − 11ᵀ/K) Qᵀ."""
    q = torch.linalg.qr(torch.randn(width, vertices, dtype=torch.float64)).Q.T
    return F.normalize(q - q.mean(0), dim=1).float()


class EtfHead(Head):
    stochastic = False
    recordable = True
    ops = ("selective_scan", "selective_scan_2d", "causal_conv1d")
    frame: Tensor

    def __init__(self, settings: EtfSettings, grid: int, channels: int) -> None:
        super().__init__()
        s = self.settings = settings
        self.summary_shape = (grid, grid, channels)
        self.projector = Projector(ProjectorShape(grid, channels, s.hidden, s.width, s.block, s.states, s.delta_rank))
        self.register_buffer("frame", simplex(min(s.vertices, s.width), s.width))

    def grow(self, new: int) -> None:
        super().grow(new)
        s = self.settings
        if (missing := self.classes - len(self.frame)) > 0:
            # Past the frame's last vertex, random directions serve: they are nearly orthogonal to all others.
            self.frame = torch.cat([self.frame, F.normalize(torch.randn(missing, s.width), dim=1).to(self.frame)])
        if self.incremental and self.projector.incremental is None:
            self.projector.add_incremental_branch()
            self.couples_rows = any((s.suppress_base, s.excite_novel, s.separate))

    def keep(self, kept: Tensor) -> None:
        # A forgotten class's vertex goes, since the projector still leads its images there.
        self.frame = torch.cat([self.frame[kept], self.frame[self.classes :]])
        super().keep(kept)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        self.frame = self.frame.new_empty(len(state.get(f"{prefix}frame", self.frame)), self.settings.width)
        super()._load_from_state_dict(state, prefix, *arguments)

    def summarise(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:].unflatten(1, self.summary_shape[:2]).float()

    def forward(self, summaries: Tensor) -> Tensor:
        return self._cosines(self.projector(summaries)[0])

    def _cosines(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(features.float(), dim=1) @ self.frame[: self.classes].T

    def trainable(self) -> list[tuple[list[nn.Parameter], float]]:
        settled = [*self.projector.identity.parameters(), *self.projector.base.parameters()]
        if self.projector.incremental is None:
            return [(settled, 1.0)]
        return [(settled, self.settings.settled_lr_scale), (list(self.projector.incremental.parameters()), 1.0)]

    def row_losses(self, summaries: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
        features, signals = self.projector(summaries)
        lengths = targets.rarity.sqrt() if self.settings.balance else 1.0
        each = losses.dot_regression(self._cosines(features).gather(1, targets.labels), lengths)
        moments = (
            losses.signal_moments(signals, targets.labels[:, 0] >= self.base_classes) if self.couples_rows else None
        )
        return self.settings.dr_weight * (each * targets.shares).sum(1), moments

    def batch_loss(self, moments: Tensor) -> Tensor:
        s = self.settings
        base, novel = losses.suppression(moments)
        return (
            s.suppress_base * base - s.excite_novel * novel + s.separate * losses.separation(moments, s.width, s.states)
        )
