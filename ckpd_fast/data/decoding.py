"""From whatever holds an image to the uint8 square that the backbone sees."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

MAX_PIXELS = 150_000_000
# Warning filters belong to the whole process, and files are opened in many threads.
_warning_filters = threading.Lock()


@dataclass(frozen=True)
class Sample:
    """One labelled image. `source` is what `decode` takes, or a function that returns it."""

    source: Any
    label: str
    name: str
    """What messages and split lists call it."""


def decode(source: Any) -> Image.Image:
    """An upright 8-bit RGB image from a path, a PIL image, an array or a tensor. Transparency lies on white."""
    if isinstance(source, str | Path):
        with _warning_filters, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(source)
        with file:
            return decode(file)
    image = source if isinstance(source, Image.Image) else _from_array(source)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} pixels is over the limit of {MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(source: Any) -> Image.Image:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        pixels = (source.float() if source.is_floating_point() else source).numpy()
        pixels = pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels
    elif isinstance(source, np.ndarray):
        pixels = source
    else:
        raise TypeError(f"expected a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        raise ValueError(f"shape {tuple(source.shape)} is not an image's: tensors are (C, H, W), arrays (H, W, C)")
    if pixels.dtype.kind == "f" and ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all():
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise ValueError("pixels must be uint8, or floats in [0, 1]; pass images without normalising them")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


@dataclass(frozen=True)
class Preprocess:
    """Centre-crop `crop_fraction` of the shorter side (None: keep the whole image), and resize to a square."""

    size: int
    interpolation: str
    crop_fraction: float | None

    def __call__(self, sample: Sample) -> Tensor:
        """(3, size, size) uint8. A failure names the image."""
        try:
            image = decode(sample.source() if callable(sample.source) else sample.source)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {sample.name}: {error}") from error
        box = (0.0, 0.0, float(image.width), float(image.height))
        if self.crop_fraction:
            side = min(image.size) * self.crop_fraction
            left, top = (image.width - side) / 2, (image.height - side) / 2
            box = (left, top, left + side, top + side)
        image = image.resize((self.size, self.size), Image.Resampling[self.interpolation.upper()], box)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def batch(self, samples: Sequence[Sample]) -> Tensor:
        """(len(samples), 3, size, size) uint8. Pillow releases the GIL, so files decode side by side."""
        # A user's Dataset is read through a function, and need not be thread-safe.
        threads = 1 if any(callable(sample.source) for sample in samples) else torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            return torch.stack(list(pool.map(self, samples)))


def check_readable(samples: Sequence[Sample]) -> None:
    """Name the first image that does not decode."""
    for sample in samples:
        Preprocess(1, "nearest", None)(sample)
