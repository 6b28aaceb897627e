"""From a batch's image rows to the input of the lowest trainable stage, through a cache where views are fixed."""

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.config.schema import AugmentSettings, RuntimeSettings
from ckpd_fast.data.augment import DRAWS, augment
from ckpd_fast.data.pixels import as_input
from ckpd_fast.events import Reporter
from ckpd_fast.inference.scoring import inference
from ckpd_fast.models import Backbone
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator
from ckpd_fast.training.batches import Batch, partners


class Feed:
    """Runs the backbone's frozen stages, without gradients. An item is view × image count + image."""

    def __init__(
        self,
        backbone: Backbone,
        start: int,
        pixels: tuple[Tensor, Tensor],
        settings: AugmentSettings,
        limits: RuntimeSettings,
        seed: int,
    ) -> None:
        """`pixels` are the session's and the memory's. Joining them would bring a spilled session into memory."""
        self.start, self._count = start, sum(map(len, pixels))
        self.chunk_size = backbone.chunk_size(limits.micro_batch)
        self._backbone, self._pixels, self._settings, self._limits = backbone, pixels, settings, limits
        self._device = backbone.device
        self._draws = torch.rand(settings.fixed_views * self._count, DRAWS, generator=generator(seed, "views"))
        self._cache: dict[int, Tensor] = {}

    def move_to(self, start: int) -> None:
        """Stop before another stage."""
        if start != self.start:
            self.start, self._cache = start, {}

    def keep(self, items: Tensor, reporter: Reporter) -> None:
        """Keep the frozen stages' output for as many of these items as `runtime.cache_mb` holds, plain images first."""
        missing = [item for item in items.unique().tolist() if item not in self._cache]
        if not (self.start and missing):
            return
        one = next(iter(self._cache.values())) if self._cache else self._fixed(torch.arange(1))[0]
        missing = missing[: (self._limits.cache_mb << 20) // one.nbytes - len(self._cache)]
        rows = one.new_zeros(len(missing), *one.shape)
        for chunk in reporter.track("cache", runtime.my_chunks(len(missing), self.chunk_size)):
            rows[chunk] = self._fixed(torch.tensor(missing[chunk]))
        self._cache.update(zip(missing, runtime.add_up(rows), strict=True))

    def rows(self, batch: Batch) -> Tensor:
        picks = slice(None) if batch.picks is None else batch.picks
        if self._settings.fixed_views:
            return self.fixed(batch.items)[picks]
        images = augment(self._images(batch.items)[picks], upload(batch.draws, self._device)[picks], self._settings)
        if self._settings.mixup:
            share = upload(batch.targets.shares[: len(images), 0], self._device)
            images = torch.lerp(images[partners(len(images), self._device)], images, share.view(-1, 1, 1, 1))
        return self._frozen(images)

    def fixed(self, items: Tensor) -> Tensor:
        """Fixed views. The first of each image, whose item is the image's number, is the image itself."""
        numbers = items.tolist()
        missing = [item for item in numbers if item not in self._cache]
        if len(missing) == len(numbers):
            return self._fixed(items)
        fresh = dict(zip(missing, self._fixed(torch.tensor(missing)), strict=True)) if missing else {}
        return torch.stack([self._cache[item] if item in self._cache else fresh[item] for item in numbers])

    def _fixed(self, items: Tensor) -> Tensor:
        images = self._images(items)
        if (altered := items >= self._count).any():
            views = augment(images, upload(self._draws[items], self._device), self._settings)
            images = torch.where(upload(altered, self._device).view(-1, 1, 1, 1), views, images)
        return self._frozen(images)

    def _images(self, items: Tensor) -> Tensor:
        (own, remembered), images = self._pixels, items % self._count
        rows = own[images.clamp(max=len(own) - 1)]
        if (old := images >= len(own)).any():
            rows[old] = remembered[images[old] - len(own)]
        return as_input(rows, self._device)

    def _frozen(self, images: Tensor) -> Tensor:
        with inference(self._limits.precision, self._device):
            return self._backbone.advance(images, 0, self.start)
