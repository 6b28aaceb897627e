"""The prototype head: cosines to class means, in a space whitened by the classes' scatter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.config.schema import PrototypeSettings
from ckpd_fast.models.heads.head import ClassStatistics, Head, Targets

_FEWEST = 3


class PrototypeHead(Head):
    """cos((f − centre) Σ^(−1/2), prototype), with Σ = S + shrinkage · (S's mean eigenvalue) · I.

    f joins the class token and the mean patch token, normalised. S is the within-class covariance: the base
    classes', blended with each later session's if `fit` is given it.
    """

    uses_means = True
    stochastic = False
    recordable = True
    centre: Tensor
    whitening: Tensor
    damping: Tensor
    """The multiple of the identity in Σ; 0 if it is not known."""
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
        self.register_buffer("damping", torch.zeros(()))
        self.register_buffer("noise", torch.zeros(()))

    def grow(self, new: int) -> None:
        super().grow(new)
        self._inherited = self.whitening, self.damping
        self.prototypes = nn.Parameter(F.pad(self.prototypes.detach(), (0, 0, 0, new)))
        self.gains = F.pad(self.gains, (0, new), value=1.0)

    def summarise(self, tokens: Tensor) -> Tensor:
        patches = self.settings.patch_weight * tokens[:, 1:].mean(1)
        return F.normalize(torch.cat([tokens[:, 0], patches], dim=1).float(), dim=1)

    def keep(self, kept: Tensor) -> None:
        super().keep(kept)
        self.prototypes, self.gains = (
            nn.Parameter(self.prototypes.detach()[kept], requires_grad=False),
            self.gains[kept],
        )

    def refit(self, statistics: ClassStatistics) -> None:
        # The old centre, less the means that remain, would give away a dropped class's mean.
        self.centre = statistics.means[: self.base_classes or None].mean(0)
        self.fit(statistics)

    def forward(self, summaries: Tensor) -> Tensor:
        return self._cosines(summaries)

    def _cosines(self, summaries: Tensor) -> Tensor:
        with torch.autocast(summaries.device.type, enabled=False):
            features = F.normalize((summaries - self.centre) @ self.whitening, dim=1)
            return features @ F.normalize(self.prototypes, dim=1).T * self.gains

    def trainable(self) -> list[tuple[list[nn.Parameter], float]]:
        # In the base session the prototypes move with the backbone; `fit` then replaces them with means.
        return [] if self.incremental else [([self.prototypes], 1.0)]

    def row_losses(self, summaries: Tensor, targets: Targets) -> tuple[Tensor, None]:
        log_p = F.log_softmax(self.settings.temperature * self._cosines(summaries), dim=1)
        return -(log_p.gather(1, targets.labels) * targets.shares).sum(1), None

    @torch.no_grad()
    def fit(self, statistics: ClassStatistics) -> None:
        means, counts, scatter, share, _, trained = statistics
        recentre = self.settings.recentre
        if (self.classes if recentre else self.base_classes) < _FEWEST:
            # So few classes cannot be their own centre: one alone would have no direction left.
            self.centre = means.mean(0) * (1 - 1 / len(means))
        elif recentre or not self.incremental:
            self.centre = means.mean(0)
        if scatter is not None:
            if self.settings.between and trained and not self.incremental and len(means) >= _FEWEST:
                # Training stretches the directions that tell the base classes apart, and later classes lack them.
                # Few classes have few such directions, and shrinking those would lose them to any later class.
                weight = self.settings.between * min(1, len(means) / self.settings.between_classes) ** 2
                scatter = scatter + weight * means.T.cov(correction=0)
            self._whiten(scatter, share)
        prototypes = (means - self.centre) @ self.whitening
        self.gains = self._gains(prototypes, counts)
        self.prototypes.copy_(F.normalize(prototypes, dim=1))

    def _gains(self, prototypes: Tensor, counts: Tensor) -> Tensor:
        """Noise inflates the squared norm of a mean of n images by noise/n, which lowers all of its cosines."""
        squares = prototypes.square().sum(1).clamp(min=1e-12)
        return (1 - self.settings.debias * self.noise / (counts * squares)).clamp(min=0.25).rsqrt()

    @torch.no_grad()
    def left_out(self, summaries: Tensor, labels: Tensor, statistics: ClassStatistics) -> Tensor:
        """Each image is taken out of its own class's mean. A class of one image has none left, and keeps its score."""
        counts = statistics.counts[labels]
        rest = torch.lerp(statistics.means[labels], summaries, torch.where(counts > 1, -1 / (counts - 1), 0)[:, None])
        points, prototypes = ((x - self.centre) @ self.whitening for x in (summaries, rest))
        own = F.cosine_similarity(points, prototypes) * self._gains(prototypes, (counts - 1).clamp(min=1))
        return self(summaries).scatter(1, labels[:, None], own[:, None])

    def _whiten(self, scatter: Tensor, share: float) -> None:
        scatter = scatter.double()
        eye = torch.eye(len(scatter), dtype=torch.float64, device=scatter.device)
        # The floor keeps classes of one image, whose scatter is only rounding, at a multiple of the identity.
        ridge = (self.settings.shrinkage * scatter.diagonal().mean()).clamp(min=1e-7)
        damped = scatter + ridge * eye
        if share < 1:
            # The whitening gives back the damped covariance, so no earlier session's scatter has to be kept.
            whitening, earlier_ridge = (tensor.double() for tensor in self._inherited)
            precision = whitening @ whitening.T
            if not earlier_ridge:
                # Features are normalised, so some direction has next to no scatter, and its variance is all damping.
                earlier_ridge = 1 / torch.linalg.eigvalsh(precision)[-1]
            damped = damped.lerp(torch.cholesky_inverse(torch.linalg.cholesky(precision)), 1 - share)
            ridge = ridge.lerp(earlier_ridge, 1 - share)
        # Cosines are the same under any root of the inverse, and Cholesky's is the cheapest.
        root = torch.linalg.solve_triangular(torch.linalg.cholesky(damped), eye, upper=False).T
        self.whitening, self.damping = root.float().contiguous(), ridge.float()
        self.noise = (len(root) - ridge * root.square().sum()).float()
