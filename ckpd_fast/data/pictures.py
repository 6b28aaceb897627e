"""From a file or its bytes, a PIL image, an array or a tensor to an upright 8-bit sRGB picture."""

import itertools
import math
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ckpd_fast.data import colour, rasters
from ckpd_fast.data.levels import Extent, Levels, Scaler, extent_of, fitted
from ckpd_fast.data.rasters import Note, Raster

MAX_PIXELS = 150_000_000
# A larger image is shrunk to about a quarter of this, strip by strip, so that it is never in memory twice.
_LARGE = 32_000_000
_STRIP_PIXELS = 1 << 20
_one_large_image = threading.Lock()

_T = Image.Transpose
_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}


def _ignore(sentence: str) -> None:
    pass


def decode(source: Any, levels: Levels | None = None, note: Note = _ignore) -> Image.Image:
    """The picture that a viewer shows, with transparency on white.

    `levels` scale an image of more than 8 bits; with None it is scaled by its own values. `note` is told of whatever
    is passed over.
    """
    with _opened(source, note) as raster:
        if raster.kind and levels is None:
            levels = fitted([_extent(raster, raster.kind)])
        scaler = Scaler(raster.kind, levels or {}) if raster.kind else None
        picture = _assemble(raster, scaler, note)
        if scaler:
            scaler.report(note)
        turn = _UPRIGHT.get(raster.orientation())
        return picture if turn is None else picture.transpose(turn)


def extent(source: Any, but: Collection[str] = ()) -> Extent | None:
    """The range of an image of over 8 bits, unless its kind is in `but`. Of other files only the header is read."""
    if isinstance(source, Path) and rasters.plainly_eight_bit(source):
        return None
    with _opened(source, _ignore) as raster:
        return _extent(raster, raster.kind) if raster.kind and raster.kind not in but else None


@contextmanager
def _opened(source: Any, note: Note) -> Iterator[Raster]:
    with ExitStack() as turn, rasters.opened(source, note) as raster:
        width, height = raster.size
        if width * height > MAX_PIXELS:
            raise ValueError(f"{width}×{height} pixels is over the limit of {MAX_PIXELS:,}")
        if width * height > _LARGE and not isinstance(source, Image.Image):
            turn.enter_context(_one_large_image)
            raster.draft(_shrink(raster))
        yield raster


def _shrink(raster: Raster) -> int:
    pixels = math.prod(raster.size)
    return math.ceil(math.sqrt(4 * pixels / _LARGE)) if pixels > _LARGE else 1


def _rows(raster: Raster) -> int:
    return max(1, _STRIP_PIXELS // max(1, raster.size[0]))


def _extent(raster: Raster, kind: str) -> Extent:
    colours = len(raster.mode.removesuffix("A"))
    return extent_of(kind, (strip[..., :colours] for strip in raster.strips(_rows(raster))))


def _assemble(raster: Raster, scaler: Scaler | None, note: Note) -> Image.Image:
    convert = colour.converter(raster.mode, raster.profile, raster.coding, note)
    raster.load()
    factor = _shrink(raster)
    rows = math.ceil(_rows(raster) / factor) * factor if scaler or factor > 1 else raster.size[1]
    parts = (convert(_to_bytes(strip, scaler) if scaler else strip) for strip in raster.strips(rows))
    if rows >= raster.size[1] and factor == 1:
        (picture,) = parts
        return picture
    picture = Image.new("RGB", (math.ceil(raster.size[0] / factor), math.ceil(raster.size[1] / factor)))
    for top, part in zip(itertools.count(0, rows // factor), parts):
        picture.paste(part.reduce(factor), (0, top))
    return picture


def _to_bytes(strip: np.ndarray, scaler: Scaler) -> Image.Image:
    if strip.shape[2] % 2:
        return rasters.from_bytes(scaler(strip))
    # Transparency is a share of its type's range, whatever the camera's depth.
    opaque = 1 if strip.dtype.kind == "f" else np.iinfo(strip.dtype).max
    alpha = (np.nan_to_num(strip[..., -1:] / np.float32(opaque)).clip(0, 1) * 255).round().astype(np.uint8)
    return rasters.from_bytes(np.concatenate([scaler(strip[..., :-1]), alpha], axis=2))
