"""From a file or its bytes, a PIL image, an array or a tensor to an upright 8-bit sRGB picture."""

import importlib.util
import io
import math
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from torch import Tensor

MAX_PIXELS = 150_000_000
# A larger image is shrunk to about a quarter of this, tile by tile, so that it is never in memory twice.
_LARGE = 32_000_000
_TILE = 1024
_one_large_image = threading.Lock()
# Warning filters belong to the whole process, and files are opened in many threads.
_warning_filters = threading.Lock()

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
_HEIF = (".heic", ".heif", ".hif")
_PLUG_INS = dict.fromkeys(_HEIF, "pip install pillow-heif") | {
    ".avif": "upgrade Pillow",
    ".jxl": "install and import pillow-jxl-plugin",
}


def decode(source: Any) -> Image.Image:
    """Transparency lies on white."""
    if not isinstance(source, str | Path | bytes):
        return _picture(source if isinstance(source, Image.Image) else _from_array(source))
    source = Path(source) if isinstance(source, str) else source
    # Closing frees the pixels, which has to happen before the next large image is let in.
    with ExitStack() as turn, closing(_open(source)) as file:
        if (pixels := _count(file)) > _LARGE:
            turn.enter_context(_one_large_image)
            file.draft(None, (max(1, file.width // _shrink(pixels)), max(1, file.height // _shrink(pixels))))
        return _picture(_deep_colour(file, source))


def _open(path: Path | bytes) -> Any:
    suffix = (
        path.suffix.lower() if isinstance(path, Path) else ".heic" if path[4:11] in (b"ftyphei", b"ftypmif") else ""
    )
    if suffix in _HEIF and importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    try:
        with _warning_filters, warnings.catch_warnings(action="ignore"):
            return Image.open(path if isinstance(path, Path) else io.BytesIO(path))
    except UnidentifiedImageError as error:
        if suffix in _PLUG_INS and suffix not in Image.registered_extensions():
            raise ValueError(f"Pillow needs a plug-in for {suffix} files: {_PLUG_INS[suffix]}") from error
        raise


def _count(image: Image.Image) -> int:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} pixels is over the limit of {MAX_PIXELS:,}")
    return image.width * image.height


def _shrink(pixels: int) -> int:
    return math.ceil(math.sqrt(4 * pixels / _LARGE))


def _picture(image: Image.Image) -> Image.Image:
    pixels = _count(image)
    image.load()
    convert = _converter(image)
    if pixels <= _LARGE:
        picture = convert(image)
    else:
        factor = _shrink(pixels)
        picture = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        for left, top, tile in _tiles(image, _TILE // factor * factor):
            picture.paste(convert(tile).reduce(factor), (left // factor, top // factor))
    # Pillow's parser raises all kinds of errors on malformed EXIF. Such an image is read as it lies.
    with suppress(Exception):
        picture = picture.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    return picture


def _tiles(image: Image.Image, side: int) -> Any:
    for top in range(0, image.height, side):
        for left in range(0, image.width, side):
            yield left, top, image.crop((left, top, min(left + side, image.width), min(top + side, image.height)))


def _converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """From any part of this image to RGB, by rules that the whole image sets."""
    deep = image.mode.startswith(("I", "F"))
    if deep:
        parts = (np.asarray(tile) for _, _, tile in _tiles(image, _TILE))
        ends = np.array(
            [(values.min(), values.max()) for part in parts if len(values := part[np.isfinite(part)])] or [(0, 0)]
        )
        span = _span(float(ends.min()), float(ends.max()), image.mode == "F")
    colours = "L" if deep or image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    to_srgb = _profile_transform(image.info.get("icc_profile"), colours)

    def convert(part: Image.Image) -> Image.Image:
        if deep:
            part = Image.fromarray(_to_bytes(np.asarray(part), *span))
        alpha = None
        if part.has_transparency_data:
            alpha = (part := part.convert("RGBA")).getchannel("A")
        picture = to_srgb.apply(part.convert(colours)) if to_srgb else part.convert("RGB")
        return Image.composite(picture, Image.new("RGB", part.size, "white"), alpha) if alpha else picture

    return convert


def _span(least: float, most: float, floating: bool) -> tuple[float, float]:
    """The values that become black and white.

    Cameras and microscopes put 10 or 12 bits in 16, so integers get the least depth that holds them all.
    """
    if floating and least > -1e-3 and most < 1 + 1e-3:
        return 0, 1
    if floating or least < 0 or most > 65535:
        return least, max(most, least + 1e-30)
    return 0, next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if most < 2**bits)


def _to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / max(white - black, 1e-30))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


@lru_cache(16)
def _profile_transform(profile: bytes | None, colours: str) -> Any:
    """None for a profile that acts as sRGB does, is damaged, or was made for other channels."""
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), colours, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    probe = Image.fromarray(np.indices((6, 6, 6), np.uint8).T.reshape(6, -1, 3) * 51).convert(colours)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def _deep_colour(file: Any, path: Path | bytes) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Reading again in the other byte order gives the low one."""
    modes = {_raw_mode(tile) for tile in file.tile}
    if len(modes) != 1 or not (mode := modes.pop()).startswith(("RGB;16", "RGBA;16", "LA;16")):
        return file
    most = max(high for _, high in file.getextrema()[:3])
    if most >= 64:
        return file
    white = _span(0, max(256 * most, 255), floating=False)[1]
    if file.width * file.height > _LARGE or mode.startswith("LA"):
        # The high byte alone: coarser, but without a second copy.
        lifted = [min(255, round((256 * value + 128) * 255 / white)) for value in range(256)]
        for left, top, tile in _tiles(file, _TILE):
            file.paste(tile.point(lifted * 3 + list(range(256)) * (file.mode == "RGBA")), (left, top))
        return file
    other = mode[:-1] + ("L" if mode.endswith("B") else "B")
    with _open(path) as again:
        again.tile = [
            tile._replace(args=other if isinstance(tile[3], str) else (other, *tile[3][1:])) for tile in again.tile
        ]
        high, low = np.array(file), np.asarray(again)
    high[..., :3] = _to_bytes(256 * high[..., :3].astype(np.uint16) + low[..., :3], 0, white)
    picture = Image.fromarray(high)
    picture.info = file.info
    return picture


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3])


def _from_array(source: Any) -> Image.Image:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        pixels = (source.float() if source.is_floating_point() else source).numpy()
        pixels = pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels
    elif isinstance(source, np.ndarray):
        pixels = source
    else:
        raise TypeError(f"expected a path, bytes, a PIL image, an array or a tensor, not {type(source).__name__}")
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        raise ValueError(f"shape {tuple(source.shape)} is not an image's: tensors are (C, H, W), arrays (H, W, C)")
    if pixels.dtype.kind == "f" and ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all():
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype == np.uint16:
        pixels = _to_bytes(pixels, *_span(0, pixels.max(), floating=False))
    if pixels.dtype != np.uint8:
        raise ValueError("pixels must be uint8, uint16 or floats in [0, 1]; pass images without normalising them")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
