"""A session's images, decoded once and checked before anything trains."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckpd_fast.data.decoding import Preprocess, Sample
from ckpd_fast.events import Reporter
from ckpd_fast.runtime import upload

_CHUNK = 256


@dataclass(frozen=True)
class Images:
    pixels: Tensor
    """(count, 3, S, S) uint8, on the host."""
    labels: Tensor
    digest: str
    """Of the pixels and class names, wherever the files lie."""

    def __len__(self) -> int:
        return len(self.labels)

    def only(self, kept: Tensor) -> "Images":
        """The images of a mask, under the same digest. They move within `pixels`, which may not fit in memory twice."""
        numbers = kept.nonzero()[:, 0]
        for start in range(0, len(numbers), _CHUNK):
            chunk = numbers[start : start + _CHUNK]
            self.pixels[start : start + len(chunk)] = self.pixels[chunk]
        return Images(self.pixels[: len(numbers)], self.labels[kept], self.digest)


def decode_all(
    samples: Sequence[Sample], classes: Sequence[str], prepare: Preprocess, budget: int, reporter: Reporter
) -> Images:
    """Pixels beyond `budget` bytes go to a temporary file, which the system pages in and out."""
    shape = (len(samples), 3, prepare.size, prepare.size)
    digest = _labels_digest(samples)
    pixels = np.empty(shape, np.uint8) if np.prod(shape) <= budget else None
    with tempfile.TemporaryFile() as spill:
        starts = range(0, len(samples), _CHUNK)
        for start, chunk in zip(reporter.track("read", starts), _chunks(samples, prepare), strict=True):
            digest.update(chunk.data)
            if pixels is None:
                spill.write(chunk.data)
            else:
                pixels[start : start + _CHUNK] = chunk
        if pixels is None:
            spill.flush()
            pixels = np.memmap(spill, np.uint8, "r+", shape=shape)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([numbers[sample.label] for sample in samples])
    return Images(torch.from_numpy(pixels), labels, digest.hexdigest())


def fingerprints(pixels: Tensor) -> Tensor:
    """For each prepared image of uint8 (count, 3, S, S), an int64 that tells it from any other."""
    hashes = (hashlib.sha256(image.tobytes()).digest() for image in pixels.cpu().numpy())
    return torch.tensor([int.from_bytes(found[:8], signed=True) for found in hashes], dtype=torch.int64)


def digest_of(samples: Sequence[Sample], prepare: Preprocess) -> str:
    """The `Images.digest` of these samples, without keeping their pixels."""
    digest = _labels_digest(samples)
    for chunk in _chunks(samples, prepare):
        digest.update(chunk.data)
    return digest.hexdigest()


def _chunks(samples: Sequence[Sample], prepare: Preprocess) -> Iterator[np.ndarray]:
    """Each overwrites the one before. glibc seldom reuses a freed tensor's place for the next of its size."""
    buffer = torch.empty(min(len(samples), _CHUNK), 3, prepare.size, prepare.size, dtype=torch.uint8, device="cpu")
    for start in range(0, len(samples), _CHUNK):
        some = samples[start : start + _CHUNK]
        yield prepare.batch(some, buffer[: len(some)]).numpy()


def _labels_digest(samples: Sequence[Sample]) -> Any:
    return hashlib.sha256(repr([sample.label for sample in samples]).encode())


def as_input(pixels: Tensor, device: torch.device) -> Tensor:
    """uint8 pixels as the backbone takes them."""
    return upload(pixels, device).float().div_(255)
