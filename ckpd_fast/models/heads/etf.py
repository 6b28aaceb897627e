"""The paper's head: the Mamba projector, then cosines to a fixed simplex equiangular tight frame."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.config.schema import EtfSettings
from ckpd_fast.models import losses
from ckpd_fast.models.heads.head import ClassStatistics, Head, Targets
from ckpd_fast.models.projector import Projector, ProjectorShape

_AT_ONCE = 16


def simplex(vertices: int, width: int) -> Tensor:
    """K unit rows (K, width) with cosine −1/(K−1) between any two: √(K/(K−1)) (I − 11ᵀ/K) Qᵀ."""
    q = torch.linalg.qr(torch.randn(width, vertices, dtype=torch.float64)).Q.T
    return F.normalize(q - q.mean(0), dim=1).float()


class EtfHead(Head):
    """With `shrinkage`, the projector reads whitened tokens, and each session starts it at the least-squares answer.

    Raw tokens vary most in directions that all images share. Gradient steps on a few shots follow those first, and
    so can draw old classes' images to the new vertices, however well the stored means stay in place.
    """

    stochastic = False
    recordable = True
    ops = ("selective_scan", "selective_scan_2d", "causal_conv1d")
    frame: Tensor
    centre: Tensor
    whitening: Tensor
    """Zero until the first `fit`."""

    def __init__(self, settings: EtfSettings, grid: int, channels: int) -> None:
        super().__init__()
        s = self.settings = settings
        self.summary_shape = (grid, grid, channels)
        self.projector = Projector(ProjectorShape(grid, channels, s.hidden, s.width, s.block, s.states, s.delta_rank))
        self.register_buffer("frame", simplex(min(s.vertices, s.width), s.width))
        self.fits_first, self._placed = s.shrinkage is not None, 0
        if self.fits_first:
            self.register_buffer("centre", torch.zeros(channels))
            self.register_buffer("whitening", torch.zeros(channels, channels))
            self.projector.base.block.close_gate()

    def grow(self, new: int) -> None:
        self._placed = self.classes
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
        patches = tokens[:, 1:].float()
        if self.settings.class_weight:
            patches = patches + self.settings.class_weight * tokens[:, :1]
        return patches.unflatten(1, self.summary_shape[:2])

    def forward(self, summaries: Tensor) -> Tensor:
        return self._cosines(self.projector(self._whitened(summaries))[0])

    def _whitened(self, maps: Tensor) -> Tensor:
        if not self.fits_first:
            return maps
        with torch.autocast(maps.device.type, enabled=False):
            return (maps - self.centre) @ self.whitening

    @torch.no_grad()
    def fit(self, statistics: ClassStatistics) -> None:
        # Only a session gives a scatter. Loading a model must leave its weights alone.
        if self.settings.shrinkage is None or statistics.scatter is None:
            return
        if not self.incremental:
            self._whiten(statistics.means.mean((1, 2)), statistics.scatter.double(), self.settings.shrinkage)
        if self._placed < self.classes:
            self._place(self._whitened(statistics.means))

    def _whiten(self, means: Tensor, scatter: Tensor, shrinkage: float) -> None:
        """A second time, the layers that read the tokens make up for the change, so that no output changes."""
        eye = torch.eye(len(scatter)).to(scatter)
        variance, size = float(scatter.diagonal().mean()), float(means.square().mean())
        if variance <= 1e-8 * size:
            # Classes of one image have no scatter. Take a share of the spread between them, or of a lone one's size.
            scatter = 0.01 * (float(means.var(0, correction=0).mean()) or size or 1) * eye
        root = torch.linalg.cholesky(scatter + shrinkage * scatter.diagonal().mean() * eye)
        if self.whitening.any():
            for layer in self.projector.readers():
                layer.weight.copy_(layer.weight.double() @ self.whitening.double().T @ root)
        else:
            # A lone class cannot be its own centre.
            self.centre = means.mean(0) * (1 - 1 / len(means))
        self.whitening = torch.linalg.solve_triangular(root, eye, upper=False).T.float().contiguous()

    def _place(self, maps: Tensor) -> None:
        """Change the identity branch so that the new classes' mean `maps` go to their vertices, and old outputs stay.

        This is least squares over all images of all classes, whose scatter about these means is the identity.
        """
        old, weight, vertices = self._placed, self.projector.identity.weight, self.frame[: self.classes].double()
        if not old:
            weight.zero_()
        outputs = torch.cat([self.projector(part)[0] for part in maps.split(_AT_ONCE)]).double()
        means = maps.mean((1, 2)).double()
        solver = torch.linalg.solve(means.T @ means + len(means) * torch.eye(means.shape[1]).to(means), means.T)
        # The loss leaves the outputs' length free. New targets take the old ones', or else that of a LayerNorm.
        length = self.settings.width**0.5
        if old and (reached := float((outputs * vertices)[:old].sum())) > 0:
            length = reached / float((means * solver.T)[:old].sum())
        weight += (solver[:, old:] @ (length * vertices - outputs)[old:]).T.to(weight)
        self._placed = self.classes

    def _cosines(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(features.float(), dim=1) @ self.frame[: self.classes].T

    def trainable(self) -> list[tuple[list[nn.Parameter], float]]:
        settled = [*self.projector.identity.parameters(), *self.projector.base.parameters()]
        if self.projector.incremental is None:
            return [(settled, 1.0)]
        return [(settled, self.settings.settled_lr_scale), (list(self.projector.incremental.parameters()), 1.0)]

    def row_losses(self, summaries: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
        features, signals = self.projector(self._whitened(summaries))
        each = losses.dot_regression(self._cosines(features).gather(1, targets.labels))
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
