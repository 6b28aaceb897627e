"""Which rows each training step sees. A pure function of the seed and the step, so that a resumed run, or one on
more devices, sees the same."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ckpd_fast.data.augment import DRAWS, partners
from ckpd_fast.models.heads import Targets
from ckpd_fast.seeds import derive_seed, generator
from ckpd_fast.training.views import Views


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
    """Image rows, then rows that hold a stored class mean. On the host."""

    items: Tensor
    """The view and image of each image row, as `Views` numbers them."""
    draws: Tensor
    """(image rows, DRAWS), for views that are not fixed."""
    means: Tensor
    """The class of each mean row."""
    targets: Targets
    step: int = 0
    patches: Tensor | None = None
    """(image rows, kept): the patches that each row keeps, if it drops any."""

    @property
    def images(self) -> int:
        return len(self.items)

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
        count = len(self.items)
        targets = Targets(*(torch.cat([field[:count][images], field[count:][means]]) for field in self.targets))
        patches = None if self.patches is None else self.patches[images]
        return Batch(self.items[images], self.draws[images], self.means[means], targets, self.step, patches=patches)


@dataclass(frozen=True)
class Rehearsal:
    """Rows of each batch that are set aside for exemplars, and each exemplar's odds of filling one."""

    rows: int
    odds: Tensor


@dataclass(frozen=True)
class StoredMeans:
    """Rows of each batch that hold an old class's mean feature. A class is in `pool` as often as its weight."""

    rows: int
    pool: Tensor


@dataclass(frozen=True)
class Thinning:
    """Each image keeps a random `kept` of its `patches`, until the share `until` of the schedule has passed."""

    patches: int
    kept: int
    until: float


class Batches:
    def __init__(
        self,
        views: Views,
        shuffled: Tensor,
        size: int,
        seed: int,
        means: StoredMeans | None = None,
        rehearsal: Rehearsal | None = None,
        thinning: Thinning | None = None,
    ) -> None:
        """Each batch takes the next `size` of the images `shuffled`, and then the rows that are set aside."""
        means = means or StoredMeans(0, shuffled[:0])
        self._views, self._size, self._mean_rows = views, size, means.rows
        self._augment, self._seed, self._rehearsal = views.settings, seed, rehearsal
        self._thinning = thinning
        self._images = Stream(shuffled, derive_seed(seed, "images"))
        self._means = Stream(means.pool, derive_seed(seed, "means"))

    def items(self, steps: int, first: int = 0) -> Tensor:
        """All that so many steps use, from the `first` on, in ascending order."""
        return torch.cat([self._views.new[:0], *(self.at(step).items for step in range(first, steps))]).unique()

    def at(self, step: int, progress: float = 0.0) -> Batch:
        """`progress` is the share of the learning-rate schedule that has passed."""
        random = generator(self._seed, "step", step)
        images = self._images.take(step * self._size, self._size)
        if self._rehearsal:
            old = self._rehearsal.odds.multinomial(self._rehearsal.rows, replacement=True, generator=random)
            images = torch.cat([images, self._views.exemplars[old]])
        size = len(images)
        means = self._means.take(step * self._mean_rows, self._mean_rows)
        views = torch.randint(max(self._augment.fixed_views, 1), (size,), generator=random)

        own = torch.cat([self._views.labels(images), means])
        other, share = own.clone(), torch.ones(len(own))
        if alpha := self._augment.mixup:
            blend = torch.from_numpy(np.random.default_rng([self._seed, step]).beta(alpha, alpha, size))
            other[:size], share[:size] = own[partners(size)], torch.maximum(blend, 1 - blend)
        labels, counts = torch.stack([own, other], 1), own.bincount()
        rarity = len(own) / counts.count_nonzero() / counts[labels]
        targets = Targets(labels, torch.stack([share, 1 - share], 1), rarity)
        draws = torch.rand(size, DRAWS, generator=random)
        patches = None
        if (thinning := self._thinning) and progress < thinning.until:
            patches = torch.rand(size, thinning.patches, generator=random).topk(thinning.kept).indices.sort().values
        return Batch(self._views.item(images, views), draws, means, targets, step, patches=patches)
