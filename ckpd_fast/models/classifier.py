"""A backbone and a head, with the memory that later sessions replay."""

import torch
from torch import Tensor, nn

from ckpd_fast.models.backbones import Backbone
from ckpd_fast.models.heads import Head


class Memory(nn.Module):
    """For each class: one uint8 image, the mean of its summaries, and how many images that mean is over."""

    images: Tensor
    means: Tensor
    counts: Tensor

    def __init__(self, image_size: int, summary_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(0, 3, image_size, image_size, dtype=torch.uint8))
        self.register_buffer("means", torch.zeros(0, *summary_shape))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.int64))

    def grow(self, new: int) -> None:
        for name, rows in list(self.named_buffers()):
            setattr(self, name, torch.cat([rows, rows.new_zeros(new, *rows.shape[1:])]))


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

    def summarise(self, x: Tensor, start: int = 0, patches: Tensor | None = None) -> Tensor:
        """What the head reads, from the input of the backbone's stage `start`."""
        return self.head.summarise(self.backbone(x, start, patches))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.summarise(images))
