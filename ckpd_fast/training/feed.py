"""From a batch's image rows to the input of the lowest trainable stage, through a cache where views are fixed."""

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.config.schema import AugmentSettings, RuntimeSettings
from ckpd_fast.data.augment import DRAWS, augment
from ckpd_fast.models import Backbone
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator
from ckpd_fast.training.batches import Batch, partners
from ckpd_fast.training.events import Reporter
from ckpd_fast.training.pixels import as_input


class Feed:
    """Runs the backbone's frozen stages, without gradients. An item is view × image count + image."""

    def __init__(
        self, backbone: Backbone, pixels: Tensor, settings: AugmentSettings, limits: RuntimeSettings, seed: int
    ) -> None:
        self.start = backbone.frozen_stages()
        self._backbone, self._pixels, self._settings, self._limits = backbone, pixels, settings, limits
        self._device = backbone.device
        self._draws = torch.rand(settings.fixed_views * len(pixels), DRAWS, generator=generator(seed, "views"))
        self._cache = torch.empty(0)

    def fill_cache(self, reporter: Reporter) -> None:
        """Keep the frozen stages' output for as many fixed views as `runtime.cache_mb` holds, plain images first."""
        if not (self.start and len(self._draws)):
            return
        one = self._fixed(torch.arange(1))
        count = min(len(self._draws), (self._limits.cache_mb << 20) // one.nbytes)
        cache = one.new_zeros(count, *one.shape[1:])
        for chunk in reporter.track("cache", runtime.my_chunks(count, self._limits.micro_batch)):
            cache[chunk] = self._fixed(torch.arange(chunk.start, chunk.stop))
        self._cache = runtime.add_up(cache)

    def rows(self, batch: Batch) -> Tensor:
        if self._settings.fixed_views:
            return self.fixed(batch.items)
        images = augment(self._images(batch.items), upload(batch.draws, self._device), self._settings)
        if self._settings.mixup:
            share = upload(batch.targets.shares[: len(images), 0], self._device)
            images = torch.lerp(images[partners(len(images), self._device)], images, share.view(-1, 1, 1, 1))
        return self._frozen(images)

    def fixed(self, items: Tensor) -> Tensor:
        """Fixed views. The first of each image, whose item is the image's number, is the image itself."""
        cached = items < len(self._cache)
        if not cached.any():
            return self._fixed(items)
        rows = self._cache[upload(items.clamp(max=len(self._cache) - 1), self._device)]
        if not cached.all():
            rows.index_copy_(0, upload((~cached).nonzero()[:, 0], self._device), self._fixed(items[~cached]))
        return rows

    def _fixed(self, items: Tensor) -> Tensor:
        images = self._images(items)
        if (altered := items >= len(self._pixels)).any():
            views = augment(images, upload(self._draws[items], self._device), self._settings)
            images = torch.where(upload(altered, self._device).view(-1, 1, 1, 1), views, images)
        return self._frozen(images)

    def _images(self, items: Tensor) -> Tensor:
        return as_input(self._pixels[items % len(self._pixels)], self._device)

    @torch.no_grad()
    def _frozen(self, images: Tensor) -> Tensor:
        with runtime.autocast(self._limits.precision, self._device):
            return self._backbone.advance(images, 0, self.start)
