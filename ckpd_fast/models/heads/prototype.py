"""The prototype head: cosines to class means, in a space whitened by the base classes' scatter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.config.schema import PrototypeSettings
from ckpd_fast.models.heads.head import ClassStatistics, Head, Targets


class PrototypeHead(Head):
    """cos((f − centre) Σ^(−1/2), prototype), with Σ = S + shrinkage · (S's mean eigenvalue) · I.

    f joins the summary token and the mean patch token, normalised. S is the base classes' within-class covariance.
    """

    uses_means = True
    stochastic = False
    centre: Tensor
    whitening: Tensor
    noise: Tensor
    gains: Tensor

    def __init__(self, settings: PrototypeSettings, channels: int) -> None:
        super().__init__()
        self.settings = settings
        self.summary_shape = (2 * channels,)
        self.prototypes = nn.Parameter(torch.zeros(0, 2 * channels))
        self.register_buffer("gains", torch.ones(0))
        self.register_buffer("centre", torch.zeros(2 * channels))
        self.register_buffer("whitening", torch.eye(2 * channels))
        self.register_buffer("noise", torch.zeros(()))

    def grow(self, new: int) -> None:
        super().grow(new)
        self.prototypes = nn.Parameter(F.pad(self.prototypes.detach(), (0, 0, 0, new)))
        self.gains = F.pad(self.gains, (0, new), value=1.0)

    def summarise(self, tokens: Tensor) -> Tensor:
        return F.normalize(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1).float(), dim=1)

    def forward(self, summaries: Tensor) -> Tensor:
        with torch.autocast(summaries.device.type, enabled=False):
            features = F.normalize((summaries - self.centre) @ self.whitening, dim=1)
            return features @ F.normalize(self.prototypes, dim=1).T * self.gains

    def trainable(self) -> list[tuple[list[nn.Parameter], float]]:
        # In the base session the prototypes move with the backbone; `fit` then replaces them with means.
        return [] if self.incremental else [([self.prototypes], 1.0)]

    def row_losses(self, summaries: Tensor, targets: Targets) -> tuple[Tensor, None]:
        log_p = F.log_softmax(self.settings.temperature * self(summaries), dim=1)
        return -(log_p.gather(1, targets.labels) * targets.shares).sum(1), None

    @torch.no_grad()
    def fit(self, statistics: ClassStatistics) -> None:
        means, counts, scatter = statistics
        self.centre = means[: self.base_classes].mean(0)
        if scatter is not None:
            self._whiten(scatter)
        prototypes = (means - self.centre) @ self.whitening
        # A mean of n images is longer than the true one by noise/n in its square, which lowers all of its cosines.
        squares = prototypes.square().sum(1).clamp(min=1e-12)
        signal = 1 - self.settings.debias * self.noise / (counts * squares)
        self.gains = signal.clamp(min=0.25).rsqrt()
        self.prototypes.copy_(F.normalize(prototypes, dim=1))

    def _whiten(self, scatter: Tensor) -> None:
        values, vectors = torch.linalg.eigh(scatter.double())
        values = values.clamp(min=0)
        # The floor keeps classes of one image, whose scatter is only rounding, at a multiple of the identity.
        damped = values + (self.settings.shrinkage * values.mean()).clamp(min=1e-7)
        self.whitening = ((vectors * damped.rsqrt()) @ vectors.T).float()
        self.noise = (values / damped).sum().float()
