"""Which values of an image with more than 8 bits become black and white.

No file says so reliably: cameras and microscopes put 10 or 12 bits in 16. A model therefore takes one scale from the
first such images that it learns and keeps it, so that equal values are equally bright in all of its images.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Levels = Mapping[str, Sequence[float]]
"""Black and white for images of each kind, `"integer"` and `"float"`."""

_FULL_SCALE = {"integer": (0, 65535), "float": (0, 1)}
_ROUNDING = 1e-3
# A few pixels beyond the scale are hot pixels or glints, and clipping them loses nothing of the picture.
_CLIPPED_SHARE = 1e-3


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


def extent_of(kind: str, parts: Iterable[np.ndarray]) -> Extent:
    finite = (part[np.isfinite(part)] if kind == "float" else part for part in parts)
    ends = [float(end) for values in finite if values.size for end in (values.min(), values.max())]
    return Extent(kind, min(ends, default=0), max(ends, default=0))


def fitted(extents: Iterable[Extent]) -> dict[str, list[float]]:
    """The levels that hold all of these images."""
    ends: dict[str, list[float]] = {}
    for kind, least, most in extents:
        ends.setdefault(kind, []).extend((least, most))
    return {kind: Extent(kind, min(values), max(values)).scale() for kind, values in ends.items()}


class Scaler:
    """Turns the strips of one image into bytes, and then says whether the scale suited them."""

    def __init__(self, kind: str, levels: Levels) -> None:
        self._assumed = kind not in levels
        self._kind = kind
        self._black, self._white = levels.get(kind, _FULL_SCALE[kind])
        self._values = self._clipped = self._brightest = 0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        gain = np.float32(255 / max(self._white - self._black, 1e-30))
        scaled = np.nan_to_num((values.astype(np.float32) - np.float32(self._black)) * gain)
        self._values += scaled.size
        self._clipped += int(np.count_nonzero((scaled < -1) | (scaled > 256)))
        result = scaled.clip(0, 255).round().astype(np.uint8)
        self._brightest = max(self._brightest, int(result.max()))
        return result

    def report(self, note: Callable[[str], None]) -> None:
        scale = f"the model's scale for {self._kind} images, {self._black:g} to {self._white:g}"
        if self._clipped > _CLIPPED_SHARE * self._values:
            note(
                f"{self._clipped / self._values:.1%} of its values lie outside {scale}, and are clipped; "
                "convert such images to 8 bits, or train a model whose first images include them"
            )
        elif self._assumed and self._kind == "integer" and self._brightest <= 16:
            note(
                f"it is nearly black on {scale}, since the model has learned no image of over 8 bits; "
                "convert such images to 8 bits, or teach the model some of them"
            )
