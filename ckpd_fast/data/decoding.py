"""From a sample to the uint8 square that the backbone sees."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ckpd_fast.data import colour, rasters
from ckpd_fast.data.levels import Extent, Levels, extent_of, fitted, joined, to_bytes

T = TypeVar("T")


def decode(
    source: Any, levels: Levels | None = None, note: rasters.Note = lambda _: None, grey_backdrop: bool = True
) -> Image.Image:
    """The upright 8-bit sRGB picture of a file or its bytes, a PIL image, an array or a tensor.

    `levels` and `grey_backdrop` are as in `Preprocess`. `note` is told of whatever is passed over.
    """
    values, profile, coding = rasters.read(source, note)
    image = rasters.from_bytes(to_bytes(values, levels)) if isinstance(values, np.ndarray) else values
    picture = colour.to_srgb(image, profile, coding, note)
    if not image.has_transparency_data:
        return picture
    return colour.on_backdrop(picture, image.convert("RGBA").getchannel("A"), grey_backdrop)


@dataclass(frozen=True)
class Sample:
    """One labelled image. `source` is what `decode` takes, or a function that returns it."""

    source: Any
    label: str
    name: str
    """What messages and split lists call it."""
    eight_bit: bool = False
    """Whether it is known to have 8 bits, so that `fit_levels` need not fetch it."""

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """What `decode` takes. A failure in the block names the image."""
        try:
            yield self.source() if callable(self.source) else self.source
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {self.name}: {error}") from error

    def picture(self) -> Image.Image:
        """The image at its own size, with no warning of what is passed over."""
        with self.reading() as source:
            return decode(source)

    def extent(self) -> Extent | None:
        """The range of its values, if they have over 8 bits."""
        with self.reading() as source:
            if isinstance(source, Path) and rasters.plainly_eight_bit(source):
                return None
            values = rasters.read(source, lambda _: None).values
            return extent_of(values) if isinstance(values, np.ndarray) else None


@dataclass(frozen=True)
class Preprocess:
    """Centre-crop `crop_fraction` of the shorter side (None: keep the whole image), and resize to a square."""

    size: int
    interpolation: str
    crop_fraction: float | None
    crop_rule: str | None = None
    """How the library crops. It resizes the shorter side, or with `"squash"` both, to size / crop_fraction pixels, and
    takes the `"floor"` of the crop's offset or will `"round"` it. None is the exact centre."""
    levels: Levels | None = field(default_factory=dict, hash=False)
    """Black and white for images of over 8 bits, once the model has learned any. None scales each by its own values,
    as models of version 0.1 were taught."""
    grey_backdrop: bool = True
    """Whether a mostly white shape is laid on grey. All other transparency is laid on white."""

    def __call__(self, sample: Sample) -> Tensor:
        """(3, size, size) uint8. A failure names the image."""
        with sample.reading() as source:
            image = decode(source, self.levels, partial(_warn, sample.name), self.grey_backdrop)
        image = image.resize(
            (self.size, self.size), Image.Resampling[self.interpolation.upper()], self._box(*image.size)
        )
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def _box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of the image that is kept. Resizing that part is resizing the whole and then cropping."""
        if not self.crop_fraction:
            return 0, 0, width, height
        short = min(width, height)
        if self.crop_rule is None:
            side = short * self.crop_fraction
            left, top = (width - side) / 2, (height - side) / 2
            return left, top, left + side, top + side
        resized, edges = math.floor(self.size / self.crop_fraction + 1e-9), []
        for side in (width, height):
            whole = resized if "squash" in self.crop_rule else int(resized * side / short)
            first = round((whole - self.size) / 2) if "round" in self.crop_rule else (whole - self.size) // 2
            edges.append((first * side / whole, (first + self.size) * side / whole))
        return edges[0][0], edges[1][0], edges[0][1], edges[1][1]

    def batch(self, samples: Sequence[Sample], out: Tensor | None = None) -> Tensor:
        """(len(samples), 3, size, size) uint8. Pillow releases the GIL, so files decode side by side."""
        return torch.stack(_each(self, samples), out=out)

    def readable(self, samples: Sequence[Sample]) -> tuple[list[Sample], Tensor, list[ValueError]]:
        """As `batch`, for the samples that decode: those, their pixels, and the errors of the others."""

        def attempt(sample: Sample) -> Tensor | ValueError:
            try:
                return self(sample)
            except ValueError as error:
                return error

        outcomes = _each(attempt, samples)
        good = [(sample, found) for sample, found in zip(samples, outcomes, strict=True) if isinstance(found, Tensor)]
        pixels = torch.stack([found for _, found in good]) if good else torch.empty(0)
        return [sample for sample, _ in good], pixels, [found for found in outcomes if isinstance(found, ValueError)]


def fit_levels(levels: Levels | None, samples: Sequence[Sample]) -> Levels | None:
    """`levels`, and a scale for each kind of image among the samples that has none yet.

    Refuses classes that an earlier scale would leave too faint to be told apart.
    """
    if levels is None:
        return None

    unsure = [sample for sample in samples if not sample.eight_bit]
    deep = [(sample, extent) for sample, extent in zip(unsure, _each(Sample.extent, unsure), strict=True) if extent]
    found = dict(levels)
    for extent in joined(extent for _, extent in deep):
        black, white = scale = found.setdefault(extent.kind, fitted(extent))
        own = [sample for sample, other in deep if other.kind == extent.kind]
        if extent.is_faint_on(scale) and len({sample.label for sample in own}) > 1:
            raise ValueError(
                f"images such as {own[0].name} hold only values from {extent.least:g} to {extent.most:g}, and would "
                f"be nearly blank on the model's scale for {extent.kind} images, {black:g} to {white:g}; convert them "
                "to 8 bits"
            )
    return found


def _warn(name: str, sentence: str) -> None:
    with rasters.warning_filters:
        warnings.warn(f"{name}: {sentence}", stacklevel=1)


def _each(work: Callable[[Sample], T], samples: Sequence[Sample]) -> list[T]:
    # A user's Dataset is read through a function, and need not be thread-safe.
    threads = 1 if any(callable(sample.source) for sample in samples) else torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, samples))


def check_readable(samples: Sequence[Sample]) -> None:
    """Name the first image that does not decode."""
    for sample in samples:
        sample.picture()
