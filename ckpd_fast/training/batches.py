"""Which rows each training step sees. A pure function of the seed and the step, so that a resumed run, or one on
more devices, sees the same."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ckpd_fast.config.schema import AugmentSettings
from ckpd_fast.data.augment import DRAWS
from ckpd_fast.models.heads import Targets
from ckpd_fast.seeds import derive_seed, generator


class Stream:
    """The items of `pool` without end, reshuffled after each pass."""

    def __init__(self, pool: Tensor, seed: int) -> None:
        self._pool, self._seed = pool, seed
        self._epoch, self._order = -1, pool

    def take(self, start: int, count: int) -> Tensor:
        parts = [self._pool[:0]]
        while count:
            epoch, offset = divmod(start, len(self._pool))
            if epoch != self._epoch:
                order = torch.randperm(len(self._pool), generator=generator(self._seed, epoch))
                self._epoch, self._order = epoch, self._pool[order]
            parts.append(self._order[offset : offset + count])
            start, count = start + len(parts[-1]), count - len(parts[-1])
        return torch.cat(parts)


@dataclass(frozen=True)
class Batch:
    """Image rows, then rows that replay a stored class mean. On the host, but for `picks` and `weights`."""

    items: Tensor
    """Each image row's view × image count + image."""
    draws: Tensor
    """(image rows, DRAWS), for views that are not fixed."""
    means: Tensor
    """The class of each mean row."""
    targets: Targets
    step: int = 0
    picks: Tensor | None = None
    """If only a sample of the image rows counts, those. The device draws them, so the host knows only how many."""
    weights: Tensor | None = None
    """Of each pick's loss."""

    @property
    def images(self) -> int:
        return len(self.items if self.picks is None else self.picks)

    def __len__(self) -> int:
        return self.images + len(self.means)

    def piece(self, index: int, pieces: int) -> "Batch":
        """One of `pieces` nearly equal parts. Rows 2i and 2i + 1, which Mixup blends, stay together."""
        pairs = (self.images + 1) // 2
        first, last = (pairs * bound // pieces for bound in (index, index + 1))
        # Mean rows follow the image rows, so that a piece has images or is empty.
        means = slice(len(self.means) * first // pairs, len(self.means) * last // pairs)
        return self.part(slice(2 * first, 2 * last), means)

    def part(self, images: slice, means: slice) -> "Batch":
        if self.picks is not None and self.weights is not None:
            return replace(self, picks=self.picks[images], weights=self.weights[images])
        count = len(self.items)
        targets = Targets(*(torch.cat([field[:count][images], field[count:][means]]) for field in self.targets))
        return Batch(self.items[images], self.draws[images], self.means[means], targets, self.step)


def partners(count: int, device: torch.device | None = None) -> Tensor:
    """The row that Mixup blends into each row. A last odd row has itself."""
    return (torch.arange(count, device=device) ^ 1).clamp(max=count - 1)


@dataclass(frozen=True)
class Rehearsal:
    """Rows of each batch that are set aside for the memory's images, which are the last `len(odds)` of all."""

    rows: int
    odds: Tensor


class Batches:
    def __init__(
        self,
        labels: Tensor,
        size: int,
        mean_pool: Tensor,
        mean_rows: int,
        augment: AugmentSettings,
        seed: int,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        self._labels, self._size, self._mean_rows = labels, size, mean_rows
        self._augment, self._seed, self._rehearsal = augment, seed, rehearsal
        self._streamed = len(labels) - (len(rehearsal.odds) if rehearsal else 0)
        self._images = Stream(torch.arange(self._streamed), derive_seed(seed, "images"))
        self._means = Stream(mean_pool, derive_seed(seed, "means"))

    def at(self, step: int) -> Batch:
        random = generator(self._seed, "step", step)
        images = self._images.take(step * self._size, self._size)
        if self._rehearsal and self._rehearsal.rows:
            old = self._rehearsal.odds.multinomial(self._rehearsal.rows, replacement=True, generator=random)
            images = torch.cat([images, self._streamed + old])
        size = len(images)
        means = self._means.take(step * self._mean_rows, self._mean_rows)
        views = torch.randint(max(self._augment.fixed_views, 1), (size,), generator=random)

        own = torch.cat([self._labels[images], means])
        other, share = own.clone(), torch.ones(len(own))
        if alpha := self._augment.mixup:
            blend = torch.from_numpy(np.random.default_rng([self._seed, step]).beta(alpha, alpha, size))
            other[:size], share[:size] = own[partners(size)], torch.maximum(blend, 1 - blend)
        labels, counts = torch.stack([own, other], 1), own.bincount()
        rarity = len(own) / counts.count_nonzero() / counts[labels]
        targets = Targets(labels, torch.stack([share, 1 - share], 1), rarity)
        draws = torch.rand(size, DRAWS, generator=random)
        return Batch(views * len(self._labels) + images, draws, means, targets, step)
