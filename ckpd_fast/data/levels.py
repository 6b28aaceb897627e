"""Which values of an image with more than 8 bits become black and white.

No file says so reliably: cameras and microscopes put 10 or 12 bits in 16. A model therefore takes one scale from the
first such images that it learns and keeps it, so that equal values are equally bright in all of its images.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Levels = Mapping[str, Sequence[float]]
"""Black and white for images of each kind, `"integer"` and `"float"`."""

_FULL_SCALE = {"integer": (0, 65535), "float": (0, 1)}
_ROUNDING = 1e-3
# Hot pixels and glints: so few values do not count towards a scale, and five times as many may be clipped.
_STRAY, _CLIPPED = 5e-4, 2.5e-3
# Values within so small a share of a scale are left with too few of the 256 grey levels.
_FAINT = 1 / 32
_VALUES_AT_ONCE = 1 << 22


class Extent(NamedTuple):
    """The least and the greatest finite value of one or more images of a kind."""

    kind: str
    least: float
    most: float

    def scale(self) -> list[float]:
        """Integers get the smallest bit depth that fits, and floats [0, 1] if that fits. Others are stretched."""
        if self.kind == "float" and self.least > -_ROUNDING and self.most < 1 + _ROUNDING:
            return [0, 1]
        if self.kind == "float" or self.least < 0 or self.most > 65535:
            # Images of one value have no range of their own.
            return [self.least, self.most] if self.least < self.most else sorted([0, self.most])
        return [0, next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if self.most < 2**bits)]

    def is_faint_on(self, scale: Sequence[float]) -> bool:
        return 0 < self.most - self.least < _FAINT * (scale[1] - scale[0])


def extent_of(values: np.ndarray, stray: float = _STRAY) -> Extent:
    """Of an image (height, width, channels), less its transparency and the share `stray` at either end."""
    colours = _colours(values)
    finite = colours[np.isfinite(colours)]
    if not finite.size:
        return Extent(_kind(values), 0, 0)
    left_out = int(stray * finite.size)
    finite.partition([left_out, -1 - left_out])
    return Extent(_kind(values), float(finite[left_out]), float(finite[-1 - left_out]))


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """One for each kind."""
    ends: dict[str, list[float]] = {}
    for kind, least, most in extents:
        ends.setdefault(kind, []).extend((least, most))
    return [Extent(kind, min(values), max(values)) for kind, values in ends.items()]


def fitted(extent: Extent) -> list[float]:
    """A model's scale. Values in a narrow band, such as a thermal camera's, are stretched, with room on both sides."""
    room = (extent.most - extent.least) / 2
    return [extent.least - room, extent.most + room] if extent.is_faint_on(extent.scale()) else extent.scale()


def to_bytes(values: np.ndarray, levels: Levels | None) -> np.ndarray:
    """uint8 of the same shape. With None the image has a scale of its own. Refuses a scale that loses the picture."""
    kind, colours = _kind(values), _colours(values).shape[2]
    black, white = extent_of(values, 0).scale() if levels is None else levels.get(kind, _FULL_SCALE[kind])
    # Transparency is a share of its type's range, whatever the camera's depth.
    opaque = 1 if kind == "float" else np.iinfo(values.dtype).max
    offsets = np.array([black] * colours + [0] * (values.shape[2] - colours), np.float32)
    gains = np.array(
        [255 / max(white - black, 1e-30)] * colours + [255 / opaque] * (len(offsets) - colours), np.float32
    )
    parts, clipped = [], 0
    for part in np.array_split(values, 1 + values.size // _VALUES_AT_ONCE):
        scaled = np.nan_to_num((part.astype(np.float32) - offsets) * gains)
        # A little beyond the scale is as good as white or black.
        clipped += int(np.count_nonzero(np.abs(scaled - 127.5) > 140))
        parts.append(scaled.clip(0, 255).round().astype(np.uint8))
    result, scale = np.concatenate(parts), f"the model's scale for {kind} images, {black:g} to {white:g}"
    if clipped > _CLIPPED * values.size:
        raise ValueError(
            f"{clipped / values.size:.1%} of its values lie outside {scale}; convert such images to 8 bits, or train "
            "a model whose first images include the brightest and the darkest"
        )
    if levels is not None and kind not in levels and _colours(values).any() and _colours(result).max() <= 16:
        raise ValueError(
            f"it would be nearly black on {scale}, since the model has learned no image of over 8 bits; convert such "
            "images to 8 bits, or teach the model some of them"
        )
    return result


def _kind(values: np.ndarray) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def _colours(values: np.ndarray) -> np.ndarray:
    return values[..., : 1 if values.shape[2] < 3 else 3]
