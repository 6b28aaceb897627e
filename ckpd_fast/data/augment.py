"""Batched augmentation on the device that holds the images.

A view is a pure function of an image and a row of uniform draws, so it does not depend on how a batch is split.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.config.schema import AugmentSettings

DRAWS = 10
"""Uniform numbers that one view takes."""


def augment(images: Tensor, draws: Tensor, settings: AugmentSettings) -> Tensor:
    """Random resized crop, affine warp, flip, colour jitter and Cutout of (batch, 3, S, S) images in [0, 1]."""
    area, aspect, left, top, flip, brightness, contrast, saturation, hole_x, hole_y = draws[:, :, None, None].unbind(1)
    if settings.crop < 1:
        area = settings.crop + (1 - settings.crop) * area
        ratio = ((2 * aspect - 1) * math.log(4 / 3)).exp()
        images = _crop(images, (area * ratio).sqrt().clamp(max=1), (area / ratio).sqrt().clamp(max=1), left, top)
    if settings.warp:
        images = _warp(images, settings.warp * (2 * _spare(draws[:, :6]) - 1))
    if settings.flip:
        images = torch.where(flip[:, None] < 0.5, images.flip(3), images)
    if settings.jitter:
        gains = [1 + settings.jitter * (2 * draw[:, None] - 1) for draw in (brightness, contrast, saturation)]
        images = images * gains[0]
        images = torch.lerp(_grey(images).mean((2, 3), keepdim=True), images, gains[1])
        images = torch.lerp(_grey(images), images, gains[2]).clamp(0, 1)
    if settings.cutout:
        axis = torch.linspace(0, 1, images.shape[-1], device=images.device)
        distance = torch.maximum((axis - hole_x).abs(), (axis[:, None] - hole_y).abs())
        images = images.masked_fill(distance[:, None] < settings.cutout / 2, 0.5)
    return images


def partners(count: int, device: torch.device | None = None) -> Tensor:
    """The row that Mixup blends into each row. A last odd row has itself."""
    return (torch.arange(count, device=device) ^ 1).clamp(max=count - 1)


def _spare(draws: Tensor) -> Tensor:
    """More uniform numbers, from the low bits. Drawing more would change the views that stored recipes get."""
    return (draws * 4096).frac()


def _warp(images: Tensor, change: Tensor) -> Tensor:
    """`change` (batch, 6) is added to the identity's 2×3 affine matrix: it turns, shears, scales and shifts."""
    matrices = torch.eye(2, 3, device=images.device) + change.view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _crop(images: Tensor, width: Tensor, height: Tensor, left: Tensor, top: Tensor) -> Tensor:
    size = images.shape[-1]
    axis = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    x = width * axis + (1 - width) * (2 * left - 1)
    y = height * axis[:, None] + (1 - height) * (2 * top - 1)
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
