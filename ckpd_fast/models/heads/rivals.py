"""The standard rival heads, written from their papers. All read the class token, and none keeps an image.

A base session that trains the backbone does so against the prototypes, so they all start from the same features.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.config.schema import Config
from ckpd_fast.models.heads.head import ClassStatistics, Head
from ckpd_fast.models.heads.prototype import PrototypeHead

# FeCAM holds (classes, rows, channels) offsets while it scores, so it takes this many classes at a time.
_CLASSES_AT_ONCE = 4


class _Rival(PrototypeHead):
    reads_rows = True
    left_out = Head.left_out
    seen: Tensor
    _by_class: tuple[str, ...] = ("seen",)
    """The buffers with a row for each class."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__(config.prototype, channels)
        self.rival, self._channels = config.rival, channels
        self.register_buffer("seen", torch.zeros(0))

    def grow(self, new: int) -> None:
        super().grow(new)
        for name in self._by_class:
            rows = getattr(self, name)
            setattr(self, name, torch.cat([rows, rows.new_zeros(new, *rows.shape[1:])]))

    def keep(self, kept: Tensor) -> None:
        super().keep(kept)
        for name in self._by_class:
            setattr(self, name, getattr(self, name)[kept])

    def _features(self, summaries: Tensor) -> Tensor:
        return F.normalize(summaries[:, : self._channels], dim=1)

    def forward(self, summaries: Tensor) -> Tensor:
        with torch.autocast(summaries.device.type, enabled=False):
            return self._scores(self._features(summaries))

    @torch.no_grad()
    def fit(self, statistics: ClassStatistics) -> None:
        super().fit(statistics)
        if statistics.rows:
            summaries, labels = statistics.rows
            earlier, self.seen = self.seen, self.seen + labels.bincount(minlength=self.classes)
            self._learn(self._features(summaries), labels, earlier)

    def _scores(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def _learn(self, features: Tensor, labels: Tensor, earlier: Tensor) -> None:
        """`earlier` is how many rows each class had before these."""
        raise NotImplementedError


class SimpleCil(_Rival):
    """The cosine to each class's mean (Zhou et al., 2023)."""

    sums: Tensor
    _by_class: tuple[str, ...] = ("seen", "sums")

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__(config, channels)
        self.register_buffer("sums", torch.zeros(0, channels))

    def _learn(self, features: Tensor, labels: Tensor, earlier: Tensor) -> None:
        self.sums.index_add_(0, labels, features)

    def _scores(self, features: Tensor) -> Tensor:
        return features @ F.normalize(self.sums, dim=1).T


class Fecam(SimpleCil):
    """Minus half the squared Mahalanobis distance to each mean (Goswami et al., 2023).

    A class's covariance is shrunk towards its mean variance and its mean covariance, then made a correlation matrix.
    Tukey's transform is left out, since a transformer's features can be negative.
    """

    covariances: Tensor
    precisions: Tensor
    _by_class = ("seen", "sums", "covariances", "precisions")

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__(config, channels)
        for name in ("covariances", "precisions"):
            self.register_buffer(name, torch.zeros(0, channels, channels))

    def _learn(self, features: Tensor, labels: Tensor, earlier: Tensor) -> None:
        means = self.sums / earlier.clamp(min=1)[:, None]
        super()._learn(features, labels, earlier)
        eye = torch.eye(self._channels, device=features.device)
        for label in labels.unique():
            own = features[labels == label]
            share, shift = len(own) / self.seen[label], own.mean(0) - means[label]
            # The covariance of two groups together also holds the distance between their means.
            self.covariances[label].lerp_(own.T.cov(correction=0) + (1 - share) * shift.outer(shift), share)
            own = self.covariances[label].double()
            variance = own.diagonal().mean().clamp(min=1e-12)
            # After a layer norm the mean covariance is negative, and shrinking towards it would leave no inverse.
            between = ((own.sum() - own.trace()) / (own.numel() - len(own))).clamp(min=0)
            shrunk = own + self.rival.shrinkage * (variance * eye + between * (1 - eye))
            deviations = shrunk.diagonal().sqrt()
            self.precisions[label] = torch.linalg.inv(shrunk / deviations.outer(deviations))

    def _scores(self, features: Tensor) -> Tensor:
        means, distances = F.normalize(self.sums, dim=1), []
        for first in range(0, self.classes, _CLASSES_AT_ONCE):
            part = slice(first, first + _CLASSES_AT_ONCE)
            offsets = features - means[part, None]
            distances.append((offsets @ self.precisions[part] * offsets).sum(2))
        return -0.5 * torch.cat(distances).T


class Ranpac(_Rival):
    """Ridge regression from ReLU(f W), with W random, to one-hot classes (McDonnell et al., 2023).

    Each image counts by the inverse of its class's size; otherwise classes of five images would never win. The ridge
    is chosen in the base session, on a fifth of its images. The features are kept, because a class that gains images
    changes the weight of its earlier ones.
    """

    projection: Tensor
    gram: Tensor
    targets: Tensor
    weights: Tensor
    ridge: Tensor
    features: Tensor
    owners: Tensor
    _by_class = ("seen", "targets", "weights")

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__(config, channels)
        width = config.rival.width
        self.register_buffer("projection", torch.randn(channels, width))
        self.register_buffer("gram", torch.zeros(width, width))
        self.register_buffer("targets", torch.zeros(0, width))
        self.register_buffer("weights", torch.zeros(0, width))
        self.register_buffer("ridge", torch.zeros(()))
        self.register_buffer("features", torch.zeros(0, channels))
        self.register_buffer("owners", torch.zeros(0, dtype=torch.int64))

    def keep(self, kept: Tensor) -> None:
        stay = torch.isin(self.owners, kept)
        dropped = self.owners[~stay]
        self._add(self._hidden(self.features[~stay]), dropped, -1 / self.seen[dropped, None])
        super().keep(kept)
        self.features, self.owners = self.features[stay], torch.searchsorted(kept, self.owners[stay])

    def refit(self, statistics: ClassStatistics) -> None:
        super().refit(statistics)
        self.weights = self._solve(self.ridge)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for name in ("features", "owners"):
            own = getattr(self, name)
            setattr(self, name, own.new_empty(len(state.get(prefix + name, own)), *own.shape[1:]))
        super()._load_from_state_dict(state, prefix, *arguments)

    def _learn(self, features: Tensor, labels: Tensor, earlier: Tensor) -> None:
        extended = torch.isin(self.owners, labels)
        owners = self.owners[extended]
        change = 1 / self.seen[owners, None] - 1 / earlier[owners, None]
        self._add(self._hidden(self.features[extended]), owners, change)
        self.features, self.owners = torch.cat([self.features, features]), torch.cat([self.owners, labels])

        hidden, shares = self._hidden(features), self.seen[labels, None].reciprocal()
        held = torch.arange(len(labels), device=labels.device) % 5 == 4
        for part in (~held, held):
            if part is held and not self.ridge:
                wanted = F.one_hot(labels[held], self.classes)
                ridges = self.gram.diagonal().mean() * torch.logspace(2, -2, 5, device=labels.device)
                errors = [(hidden[held] @ self._solve(ridge).T - wanted).square().sum() for ridge in ridges]
                self.ridge = ridges[torch.stack(errors).argmin()]
            self._add(hidden[part], labels[part], shares[part])
        self.weights = self._solve(self.ridge)

    def _hidden(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu_()

    def _add(self, hidden: Tensor, labels: Tensor, shares: Tensor) -> None:
        self.gram.addmm_(hidden.T, hidden * shares)
        self.targets.index_add_(0, labels, hidden * shares)

    def _solve(self, ridge: Tensor) -> Tensor:
        damped = self.gram.double()
        damped.diagonal().add_(ridge)
        return torch.cholesky_solve(self.targets.T.double(), torch.linalg.cholesky(damped)).T.float().contiguous()

    def _scores(self, features: Tensor) -> Tensor:
        return self._hidden(features) @ self.weights.T
