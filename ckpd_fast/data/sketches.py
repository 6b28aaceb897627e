"""Perceptual hashes, which know a picture again after it was resized, saved again, mirrored or turned.

A sketch holds the signs of the 16 × 16 lowest frequencies of an image's brightness. Unrelated pictures differ in about
half of those bits, and copies in a few.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ckpd_fast import runtime

_SIDE = 16
SKETCH_BYTES = _SIDE**2 // 8
# In grey levels. A frequency that a drawing lacks must not take its sign from noise.
_ABSENT = 0.02
# Copies differ in at most so many bits, and in at most this share of what two pictures of their class usually do.
_MOST_BITS, _SHARE_OF_USUAL = 30, 1 / 3
_AT_ONCE = 256


def sketches(pixels: Tensor) -> Tensor:
    """(count, SKETCH_BYTES) uint8 on the CPU, from uint8 images (count, 3, S, S)."""
    return _packed(_spectra(pixels))


def turned_sketches(pixels: Tensor) -> Tensor:
    """(count, 8, SKETCH_BYTES): those of each image in every way that it can be mirrored and turned."""
    spectra, mirror = _spectra(pixels), torch.tensor([1.0, -1.0]).repeat(_SIDE // 2)
    flips = [spectra, spectra * mirror, spectra * mirror[:, None], spectra * mirror * mirror[:, None]]
    return _packed(torch.stack([*flips, *(flip.mT for flip in flips)], 1))


def are_copies(turned: Tensor, known: Tensor) -> Tensor:
    """For each image of `turned_sketches`, whether it shows a picture among the sketches `known`, all of one class."""
    if not len(known):
        return torch.zeros(len(turned), dtype=torch.bool)
    # The pictures of a fixed camera are all alike, so a copy has to be closer than that.
    some = torch.cat([x[:: 1 + len(x) // _AT_ONCE] for x in (known, turned[:, 0])])
    apart = _distances(some, some)
    usual = float(apart[apart > 0].median()) if apart.any() and len(some) > 3 else math.inf
    nearest = torch.full((len(turned),), math.inf)
    for rows in runtime.chunks(len(turned), _AT_ONCE):
        for part in known.split(16 * _AT_ONCE):
            nearest[rows] = nearest[rows].minimum(_distances(turned[rows], part).amin((1, 2)))
    return nearest <= min(_MOST_BITS, _SHARE_OF_USUAL * usual)


def _spectra(pixels: Tensor) -> Tensor:
    size = pixels.shape[-1]
    waves = (torch.arange(_SIDE)[:, None] * (torch.arange(size) + 0.5) * math.pi / size).cos() / size
    greys = (part.cpu().sum(1, dtype=torch.int16) / 3 for part in pixels.split(_AT_ONCE // 8))
    return torch.cat([waves @ grey @ waves.T for grey in greys])


def _packed(spectra: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits((spectra > _ABSENT).flatten(-2).numpy(), -1))


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """In bits, from each sketch of `first` (..., SKETCH_BYTES) to each of `second`."""
    left, right = (2 * torch.from_numpy(np.unpackbits(x.numpy(), -1)).float() - 1 for x in (first, second))
    return (_SIDE**2 - left @ right.T) / 2
