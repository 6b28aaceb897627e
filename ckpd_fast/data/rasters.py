"""An image's stored values, upright.

Pillow reads them, except where it would lose something: libvips reads PNGs and TIFFs that are deep or very large, and
AVIFs with a crop box. Forms that neither reads correctly are refused by name.
"""

import importlib.util
import io
import math
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from ckpd_fast import limits
from ckpd_fast.data import colour, tiff_forms

Note = Callable[[str], None]
"""Takes a sentence on something in the image that is passed over."""

# Warning filters belong to the whole process, and files are opened in many threads.
warning_filters = threading.Lock()
_lent_files, _one_large_image = threading.Lock(), threading.Lock()

# An image of more pixels is shrunk to about a quarter of this as it is read.
_LARGE = 32_000_000
_HEIF = (".heic", ".heif", ".hif")
_PLUG_INS = dict.fromkeys(_HEIF, "pip install pillow-heif")
_PLUG_INS |= {".avif": "upgrade Pillow", ".jxl": "install and import pillow-jxl-plugin"}
# In these, the other frames are previews, depth maps or layers of the one picture.
_ONE_PICTURE = {"MPO", "PSD", "HEIF"}
_MAY_BE_DEEP = ("TIFF", "PNG", "AVIF", "PPM", "SGI", "JPEG2000")
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on those of some cameras.
_UPRIGHT = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))


class Raster(NamedTuple):
    values: Image.Image | np.ndarray
    """An array (height, width, channels) if they have more than 8 bits."""
    profile: bytes | None = None
    coding: colour.Coding | None = None


def read(source: Any, note: Note) -> Raster:
    """From a path, a file's bytes, a PIL image, an array or a tensor."""
    if isinstance(source, str | Path | bytes):
        return _from_file(Path(source) if isinstance(source, str) else source, note, None)
    if not isinstance(source, Image.Image):
        return _from_array(source)
    if content := _unread_file(source):
        return _from_file(content, note, source)
    if hasattr(source, "tag_v2") and not tiff_forms.suits_pillow(source.tag_v2, loaded=True):
        raise ValueError("Pillow misreads this form of TIFF; pass the file's path")
    _shrinkage(*source.size)
    return _by_pillow(source, b"", note)


def plainly_eight_bit(path: Path) -> bool:
    """Whether its first bytes say so, which is much quicker to learn than its values."""
    with _Metered(path) as file:
        start = file.read(25)
    is_png = start.startswith(b"\x89PNG")
    return start.startswith((b"\xff\xd8", b"RIFF", b"BM", b"GIF")) or (is_png and start[24:] != b"\x10")


def from_bytes(values: np.ndarray) -> Image.Image:
    """From uint8 (height, width, channels)."""
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


class _Metered(io.BufferedReader):
    """An image file within the limits, which can be read only so many times until `reads` is raised."""

    def __init__(self, source: Path | bytes) -> None:
        if isinstance(source, Path) and source.exists() and not source.is_file():
            raise ValueError("it is not an ordinary file")
        size = source.stat().st_size if isinstance(source, Path) else len(source)
        limits.check("its file", size, limits.IMAGE_BYTES, "bytes")
        super().__init__(io.FileIO(source) if isinstance(source, Path) else io.BytesIO(source))
        self.reads: float = limits.HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.reads -= 1
        if self.reads < 0:
            raise ValueError(
                f"it is damaged: its header does not end within the limit of {limits.HEADER_READS:,} reads"
            )
        return super().read(size)


def _from_file(source: Path | bytes, note: Note, like: Image.Image | None) -> Raster:
    """`like` is the user's own PIL image of this file, whose frame and `info` count."""
    # Given a name, Pillow maps an uncompressed file into memory, and scrambles one that is stored on its side.
    with _Metered(source) as file:
        head = file.read(1 << 16)
        image = _identify(file, source.suffix.lower() if isinstance(source, Path) else "", head)
        if image is None:
            return _by_vips(source, "tiff", note, tiff_forms.channels_for_vips(tiff_forms.read_tags(file), note))
        if like:
            image.seek(like.tell())
            image.info = dict(like.info)
        elif image.format not in _ONE_PICTURE and getattr(image, "is_animated", False):
            note("only the first of its frames or pages is read")
        file.reads, factor = math.inf, _shrinkage(*image.size)
        streams = factor > 1 and image.mode != "CMYK"
        if image.format == "TIFF" and (not tiff_forms.suits_pillow(image.tag_v2) or (streams and "A" in image.mode)):
            channels = tiff_forms.channels_for_vips(image.tag_v2, note)
            return _by_vips(source, "tiff", lambda _: None, channels, page=image.tell())
        if image.format == "PNG" and (head[24] == 16 or streams):
            return _by_vips(source, "png", note)._replace(coding=colour.coding(image, head))
        if image.format == "AVIF" and b"\0\0\0\x28clap" in head:
            return _by_vips(source, "heif", note)._replace(coding=colour.coding(image, head))
        if _loses_low_bytes(image, head):
            raise ValueError(f"a 16-bit {image.format} file of this kind is not supported; save it as a PNG or a TIFF")
        if factor == 1:
            return _by_pillow(image, head, note)
        # Closing frees the pixels, which has to happen before the next large image is let in.
        with _one_large_image, closing(image):
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            return _by_pillow(image, head, note, _shrinkage(*image.size))


def _identify(file: Any, suffix: str, head: bytes) -> Any:
    """Pillow's image, or None for a TIFF of a form that it does not know."""
    suffix = ".heic" if head[4:11] in (b"ftyphei", b"ftypmif") and suffix != ".avif" else suffix
    if suffix in _HEIF and importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    try:
        with warning_filters, warnings.catch_warnings(action="ignore"):
            return Image.open(file)
    except UnidentifiedImageError as error:
        if head.startswith(tiff_forms.STARTS):
            return None
        if suffix in _PLUG_INS and suffix not in Image.registered_extensions():
            raise ValueError(f"Pillow needs a plug-in for {suffix} files: {_PLUG_INS[suffix]}") from error
        raise ValueError("it is in no image format that Pillow knows, or is damaged") from error


def _shrinkage(width: int, height: int) -> int:
    """How many times smaller the image is read. Refuses one that is over the limit."""
    if width * height > limits.PIXELS:
        raise ValueError(f"{width}×{height} pixels is over the limit of {limits.PIXELS:,}")
    return math.ceil(math.sqrt(4 * width * height / _LARGE)) if width * height > _LARGE else 1


def _loses_low_bytes(image: Any, head: bytes) -> bool:
    """Pillow keeps the high byte of these, so a camera's 12 bits in 16 would be nearly black."""
    if image.mode[0] in "IF":
        return image.format == "FITS"  # it swaps their bytes instead
    if image.format == "JPEG2000":
        return head.partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f"
    is_deep_ppm = image.format == "PPM" and image.tile[0].args[-1] == 65535
    return is_deep_ppm or (image.format == "SGI" and head[3] == 2)


def _by_pillow(image: Image.Image, head: bytes, note: Note, factor: int = 1) -> Raster:
    profile, coding = image.info.get("icc_profile"), colour.coding(image, head)
    if not (profile or coding or "srgb" in image.info) and not 0.4 < image.info.get("gamma", 0.45) < 0.6:
        note(f"its gamma of {image.info['gamma']:g} is not applied")
    image.load()
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises all kinds of errors
        note("its EXIF data is malformed, so it is read without rotation")
        turn = None
    # The result must outlive the file, and values that are palette entries or over 8 bits cannot be averaged.
    image = image.reduce(factor) if factor > 1 and image.mode[0] in "LRC" else image.copy() if head else image
    image = image if turn is None else image.transpose(turn)
    return Raster(np.asarray(image)[..., None] if image.mode[0] in "IF" else image, profile, coding)


def _by_vips(source: Path | bytes, loader: str, note: Note, channels: int = 4, **options: Any) -> Raster:
    """`channels` is how many hold the picture and its transparency."""
    import pyvips

    try:
        # A source, unlike a file name, is never answered from libvips's cache.
        if isinstance(source, Path):
            stream = pyvips.Source.new_from_file(os.fsencode(source))
        else:
            stream = pyvips.Source.new_from_memory(source)
        load = getattr(pyvips.Image, f"{loader}load_source")
        image = load(stream, access="sequential", fail_on="error", unlimited=True, **options)
        factor = _shrinkage(image.width, image.height)
        image = image.shrink(min(factor, image.width), min(factor, image.height)).copy_memory().autorot()
        values = image.numpy().reshape(image.height, image.width, -1)[..., :channels]
    except pyvips.Error as error:
        raise ValueError("; ".join(dict.fromkeys(line.strip() for line in str(error).splitlines()))) from error
    if loader == "tiff" and image.get_n_pages() > 1:
        note("only the first of its frames or pages is read")
    profile = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else None
    return Raster(from_bytes(values) if values.dtype == np.uint8 else values, profile)


def _unread_file(image: Any) -> bytes | None:
    """The file behind a PIL image that is not loaded yet, in the formats that Pillow does not always read correctly."""
    with _lent_files:
        if image.format not in _MAY_BE_DEEP or not (image.tile and image.fp):
            return None
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read(limits.IMAGE_BYTES + 1)
        image.fp.seek(position)
        return content


def _from_array(source: Any) -> Raster:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        pixels = (source.float() if source.is_floating_point() else source).numpy()
        pixels = pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels
    elif isinstance(source, np.ndarray):
        pixels = source
    else:
        raise TypeError(f"expected a path, bytes, a PIL image, an array or a tensor, not {type(source).__name__}")
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise ValueError(f"shape {tuple(source.shape)} is not an image's: tensors are (C, H, W), arrays (H, W, C)")
    _shrinkage(pixels.shape[1], pixels.shape[0])
    if pixels.dtype.kind == "f" and ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all():
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype.str[1:] not in ("u1", "u2"):
        raise ValueError("pixels must be uint8, uint16 or floats in [0, 1]; pass images without normalising them")
    return Raster(from_bytes(pixels) if pixels.dtype == np.uint8 else pixels)
