"""The images of a session in all their views: their pixels, labels and numbers, and what frozen stages make of them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import runtime
from ckpd_fast.config.schema import AugmentSettings, RuntimeSettings
from ckpd_fast.data.augment import DRAWS, augment, partners
from ckpd_fast.data.pixels import Images, as_input
from ckpd_fast.events import Reporter
from ckpd_fast.inference.scoring import inference
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.runtime import upload
from ckpd_fast.seeds import generator


class Exemplars(NamedTuple):
    """Images of old classes."""

    pixels: Tensor
    """(count, 3, S, S) uint8, on the host."""
    labels: Tensor


class Views:
    """An *item* is a number for one view of one image. Only this class knows how it is formed.

    `new` and `exemplars` are the items of the session's own images and of the old classes', each as it is.
    The backbone's stages before `start` are frozen: they run without gradients, and their output can be cached.
    """

    def __init__(
        self,
        classifier: Classifier,
        images: Images,
        exemplars: Exemplars | None,
        settings: AugmentSettings,
        limits: RuntimeSettings,
        seed: int,
        reporter: Reporter,
    ) -> None:
        exemplars = exemplars or Exemplars(images.pixels[:0], images.labels[:0])
        # Joining the pixels would bring a session that was spilled to disk into memory.
        self._pixels = images.pixels, exemplars.pixels
        self._labels = torch.cat([images.labels, exemplars.labels])
        self._count = len(self._labels)
        self.new, self.exemplars = torch.arange(self._count).split([len(images), len(exemplars.labels)])
        self.settings, self.reporter, self.start = settings, reporter, 0
        self.chunk_size = classifier.backbone.chunk_size(limits.micro_batch)
        self._classifier, self._limits, self._device = classifier, limits, classifier.backbone.device
        self._draws = torch.rand(settings.fixed_views * self._count, DRAWS, generator=generator(seed, "views"))
        self._cache: dict[int, Tensor] = {}

    def item(self, images: Tensor, view: Tensor | int) -> Tensor:
        """View 0 is the image itself."""
        return view * self._count + images

    def items(self, images: Tensor, views: Iterable[int]) -> Tensor:
        """Each of these views of each image."""
        return torch.cat([images[:0], *(self.item(images, view) for view in views)])

    def image(self, items: Tensor) -> Tensor:
        return items % self._count

    def labels(self, items: Tensor) -> Tensor:
        return self._labels[self.image(items)]

    def is_exemplar(self, items: Tensor) -> Tensor:
        return self.image(items) >= len(self.new)

    def freeze(self, stages: int) -> None:
        """Take so many leading stages as frozen from now on."""
        if stages != self.start:
            self.start, self._cache = stages, {}

    def cache(self, items: Tensor) -> None:
        """Keep the frozen stages' output for as many of these items as `runtime.cache_mb` holds, plain images first."""
        missing = [item for item in items.unique().tolist() if item not in self._cache]
        if not (self.start and missing):
            return
        one = next(iter(self._cache.values())) if self._cache else self._fixed(torch.arange(1))[0]
        missing = missing[: (self._limits.cache_mb << 20) // one.nbytes - len(self._cache)]
        rows = one.new_zeros(len(missing), *one.shape)
        for chunk in self.reporter.track("cache", runtime.my_chunks(len(missing), self.chunk_size)):
            rows[chunk] = self._fixed(torch.tensor(missing[chunk]))
        self._cache.update(zip(missing, runtime.add_up(rows), strict=True))

    def inputs(self, items: Tensor) -> Tensor:
        """The input of the stage `start` for these fixed views."""
        numbers = items.tolist()
        missing = [item for item in numbers if item not in self._cache]
        if len(missing) == len(numbers):
            return self._fixed(items)
        fresh = dict(zip(missing, self._fixed(torch.tensor(missing)), strict=True)) if missing else {}
        return torch.stack([self._cache[item] if item in self._cache else fresh[item] for item in numbers])

    def drawn_inputs(self, items: Tensor, draws: Tensor, shares: Tensor) -> Tensor:
        """The same for the rows of a batch. Unless views are fixed, `draws` and Mixup's `shares` make them."""
        if self.settings.fixed_views:
            return self.inputs(items)
        images = augment(self._images(items), upload(draws, self._device), self.settings)
        if self.settings.mixup:
            share = upload(shares[: len(images)], self._device)
            images = torch.lerp(images[partners(len(images), self._device)], images, share.view(-1, 1, 1, 1))
        return self._frozen(images)

    def inference(self) -> AbstractContextManager[None]:
        """No gradients, in the precision of training."""
        return inference(self._limits.precision, self._device)

    def features_of(self, inputs: Tensor) -> Tensor:
        """What the head scores, without gradients, from the input of the stage `start`."""
        with self.inference():
            return self._classifier.summarise(inputs, self.start)

    def features(self, items: Tensor, stage: str) -> Tensor:
        """Of any number of fixed views, on every rank. `stage` names the pass in the reports."""
        found = torch.zeros(len(items), *self._classifier.head.summary_shape, device=self._device)
        with runtime.in_eval_mode(self._classifier.backbone):  # no adapter drops inputs
            for chunk in self.reporter.track(stage, runtime.my_chunks(len(items), self.chunk_size)):
                found[chunk] = self.features_of(self.inputs(items[chunk]))
        return runtime.add_up(found)

    def _fixed(self, items: Tensor) -> Tensor:
        images = self._images(items)
        if (altered := items >= self._count).any():
            views = augment(images, upload(self._draws[items], self._device), self.settings)
            images = torch.where(upload(altered, self._device).view(-1, 1, 1, 1), views, images)
        return self._frozen(images)

    def _images(self, items: Tensor) -> Tensor:
        (new, exemplars), images = self._pixels, self.image(items)
        rows = new[images.clamp(max=len(new) - 1)]
        if (old := images >= len(new)).any():
            rows[old] = exemplars[images[old] - len(new)]
        return as_input(rows, self._device)

    def _frozen(self, images: Tensor) -> Tensor:
        with self.inference():
            return self._classifier.backbone.advance(images, 0, self.start)
