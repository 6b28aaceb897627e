"""From an 8-bit picture in the colours that its file declares to sRGB, and from transparency to a backdrop."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

Coding = tuple[int, int]
"""The colour primaries and the transfer curve, by their numbers in ITU-T H.273."""

# Unspecified, or so near to sRGB that viewers show them as it: BT.709 and BT.601, and the curves of ordinary video.
_SRGB_PRIMARIES, _SRGB_CURVES = {1, 2, 5, 6, 7}, {1, 2, 4, 6, 13, 14, 15}
_CURVE_NAMES = {8: "linear light", 16: "HDR with the PQ curve", 18: "HDR with the HLG curve"}
_NEARLY_WHITE, _HIDDEN = 230, 0.25
# From linear BT.2020 and Display P3 to linear sRGB.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}


def coding(image: Image.Image, head: bytes) -> Coding | None:
    """The code points of a HEIC, an AVIF or a PNG file that starts with `head`. Pillow reads only the first kind."""
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    if image.format == "AVIF" and (box := head.partition(b"colrnclx")[2][:4]):
        return int.from_bytes(box[:2]), int.from_bytes(box[2:])
    if image.format == "PNG" and (chunk := head.partition(b"\0\0\0\x04cICP")[2][:2]):
        return chunk[0], chunk[1]
    return None


def to_srgb(
    image: Image.Image, profile: bytes | None, coding: Coding | None, note: Callable[[str], None]
) -> Image.Image:
    """RGB, without the transparency. Refuses colours that sRGB cannot show without tone mapping."""
    if profile and (at := profile.find(b"cicp\0\0\0\0")) >= 0:
        _check((1, profile[at + 9]))  # HDR profiles carry the curve's number, which LittleCMS does not read
    if coding:
        _check((1, coding[1]) if profile else coding)
    colours = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    try:
        transform = _profile_transform(profile, colours) if profile else None
    except (ImageCms.PyCMSError, OSError):
        transform = None
        note("its colour profile is damaged or made for other channels, and is not applied")
    image = image.convert("RGBA") if image.has_transparency_data else image
    picture = transform.apply(image.convert(colours)) if transform else image.convert("RGB")
    matrix = _TO_SRGB.get(coding[0]) if coding and not profile else None
    return _change_primaries(picture, matrix) if matrix else picture


def on_backdrop(picture: Image.Image, alpha: Image.Image, grey: bool) -> Image.Image:
    """On white. With `grey`, a picture that white would hide much of goes on mid-grey, which shows black too."""
    weights = np.asarray(alpha)
    hidden = grey and weights[np.asarray(picture).min(2) >= _NEARLY_WHITE].sum() > _HIDDEN * weights.sum()
    return Image.composite(picture, Image.new("RGB", picture.size, "grey" if hidden else "white"), alpha)


def _check(coding: Coding) -> None:
    primaries, curve = coding
    if curve not in _SRGB_CURVES:
        name = _CURVE_NAMES.get(curve, f"coded with the H.273 transfer curve {curve}")
        raise ValueError(f"it is {name}, which is not supported; export it as an ordinary sRGB image")
    if primaries not in _SRGB_PRIMARIES and primaries not in _TO_SRGB:
        raise ValueError(f"its H.273 colour primaries {primaries} are not supported; export it as an sRGB image")


def _change_primaries(picture: Image.Image, matrix: list[list[float]]) -> Image.Image:
    coded = np.linspace(0, 1, 256, dtype=np.float32)
    light = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    mixed = light[np.asarray(picture)] @ np.array(matrix, np.float32).T
    return Image.fromarray(np.searchsorted((light[1:] + light[:-1]) / 2, mixed).astype(np.uint8))


@lru_cache(16)
def _profile_transform(profile: bytes, colours: str) -> Any:
    """None for a profile that acts as sRGB does."""
    transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), colours, "RGB")
    probe = Image.fromarray(np.indices((6, 6, 6), np.uint8).T.reshape(6, -1, 3) * 51).convert(colours)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
