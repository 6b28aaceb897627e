"""A backbone and a head, with the memory that later sessions rehearse."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.data.sketches import SKETCH_BYTES
from ckpd_fast.models.backbones import Backbone
from ckpd_fast.models.heads import ClassStatistics, Head


class Memory(nn.Module):
    """For each class: a uint8 exemplar, the mean of its features, and how many images it was learned from.

    `extra_images` are further exemplars, of the classes `extra_owners`. `samples` are the features of a few images, of
    the classes `owners`; they serve confidence, and never training. `fingerprints` are hashes of all images that the
    classes `fingerprint_owners` were taught, so that none counts twice. `sketches` know near copies of them too.
    """

    images: Tensor
    means: Tensor
    counts: Tensor
    samples: Tensor
    owners: Tensor
    extra_images: Tensor
    extra_owners: Tensor
    fingerprints: Tensor
    fingerprint_owners: Tensor
    sketches: Tensor
    sketch_owners: Tensor
    PICTURES = ("images", "extra_images", "extra_owners", "sketches", "sketch_owners")
    """What shows the training images. It is stored apart, and a model scores without it."""
    _BY_CLASS = ("images", "means", "counts")
    _OWNED = (
        ("samples", "owners"),
        ("extra_images", "extra_owners"),
        ("fingerprints", "fingerprint_owners"),
        ("sketches", "sketch_owners"),
    )

    def __init__(self, image_size: int, summary_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(0, 3, image_size, image_size, dtype=torch.uint8))
        self.register_buffer("means", torch.zeros(0, *summary_shape))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("samples", torch.zeros(0, *summary_shape))
        self.register_buffer("owners", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("extra_images", self.images.clone())
        self.register_buffer("extra_owners", self.owners.clone())
        self.register_buffer("fingerprints", self.owners.clone())
        self.register_buffer("fingerprint_owners", self.owners.clone())
        self.register_buffer("sketches", torch.zeros(0, SKETCH_BYTES, dtype=torch.uint8))
        self.register_buffer("sketch_owners", self.owners.clone())

    @property
    def has_images(self) -> bool:
        return bool(self.images.shape[-1])

    @property
    def stored_images(self) -> int:
        return len(self.images) + len(self.extra_images) if self.has_images else 0

    def drop_images(self) -> None:
        """Each exemplar is left with no pixels."""
        self.images, self.extra_images = self.images[..., :0, :0].clone(), self.extra_images[..., :0, :0].clone()

    def grow(self, new: int) -> None:
        for name in self._BY_CLASS:
            rows = getattr(self, name)
            setattr(self, name, torch.cat([rows, rows.new_zeros(new, *rows.shape[1:])]))

    def keep(self, kept: Tensor) -> None:
        for name in self._BY_CLASS:
            setattr(self, name, getattr(self, name)[kept])
        for rows, owners in self._OWNED:
            stay = torch.isin(getattr(self, owners), kept)
            setattr(self, rows, getattr(self, rows)[stay])
            setattr(self, owners, torch.searchsorted(kept, getattr(self, owners)[stay]))

    def statistics(self) -> ClassStatistics:
        return ClassStatistics(self.means, self.counts)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for name in chain(*self._OWNED):
            own = getattr(self, name)
            setattr(self, name, own.new_empty(len(state.get(prefix + name, own)), *own.shape[1:]))
        super()._load_from_state_dict(state, prefix, *arguments)


class Classifier(nn.Module):
    """Images (batch, 3, S, S) in [0, 1] to scores (batch, classes)."""

    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.memory = Memory(backbone.image_size, head.summary_shape)

    def grow(self, new: int) -> None:
        """Make room for a session's classes."""
        self.head.grow(new)
        self.memory.grow(new)

    def keep(self, kept: Tensor) -> None:
        """Drop every class but these, which ascend."""
        self.head.keep(kept)
        self.memory.keep(kept)

    def summarise(self, x: Tensor, start: int = 0) -> Tensor:
        """What the head reads, from the input of the backbone's stage `start`."""
        return self.head.summarise(self.backbone(x, start))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.summarise(images))
