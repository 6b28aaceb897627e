"""An image's stored values, strip by strip, from the library that reads its form correctly.

Pillow reads all 8-bit images and plain grey ones of more bits. libvips reads the rest: 16-bit colour, of which Pillow
keeps the high byte, TIFFs whose layout it misreads, and AVIFs with a crop box, which it ignores.
"""

import importlib.util
import io
import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from ckpd_fast.data import tiff_forms
from ckpd_fast.data.colour import Coding

Note = Callable[[str], None]
"""Takes a sentence on something in the image that is passed over."""

# Warning filters belong to the whole process, and files are opened in many threads.
warning_filters = threading.Lock()
_lent_files = threading.Lock()

_HEAD = 1 << 16
_HEIF = (".heic", ".heif", ".hif")
_PLUG_INS = dict.fromkeys(_HEIF, "pip install pillow-heif") | {
    ".avif": "upgrade Pillow",
    ".jxl": "install and import pillow-jxl-plugin",
}
# In these, the other frames are previews, depth maps or layers of the one picture.
_ONE_PICTURE = {"MPO", "PSD", "HEIF"}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_VIPS_TYPES = {"uchar": "u1", "char": "i1", "ushort": "u2", "short": "i2", "uint": "u4", "int": "i4", "float": "f4"}


class Raster(ABC):
    size: tuple[int, int]
    mode: str
    """Pillow's name for the strips' channels, once they have 8 bits."""
    kind: str | None = None
    """`"integer"` or `"float"` for more than 8 bits. The strips are then arrays (rows, width, channels)."""
    profile: bytes | None = None
    coding: Coding | None = None

    @abstractmethod
    def strips(self, rows: int) -> Iterator[Any]:
        """From the top, as PIL images or arrays."""

    def load(self) -> None:  # noqa: B027
        """Decode what cannot be read in strips. Only then is `size` final."""

    def orientation(self) -> Any:
        """The EXIF orientation that the strips still need."""
        return 1

    def draft(self, factor: int) -> None:  # noqa: B027
        """The image may be read up to this many times smaller, if that is cheaper."""


class _PillowRaster(Raster):
    def __init__(self, image: Image.Image, head: bytes, note: Note) -> None:
        self._image, self._note = image, note
        self.kind = {"I": "integer", "F": "float"}.get(image.mode[0])
        self.size, self.mode = image.size, "L" if self.kind else image.mode
        self.profile, self.coding = image.info.get("icc_profile"), _coding(image, head)
        if not (self.profile or self.coding or "srgb" in image.info) and not 0.4 < image.info.get("gamma", 0.45) < 0.6:
            note(f"its gamma of {image.info['gamma']:g} is not applied")

    def draft(self, factor: int) -> None:
        self._image.draft(None, (max(1, self.size[0] // factor), max(1, self.size[1] // factor)))

    def load(self) -> None:
        self._image.load()
        self.size = self._image.size

    def strips(self, rows: int) -> Iterator[Any]:
        self.load()
        image, (width, height) = self._image, self.size
        boxes = ((0, top, width, min(top + rows, height)) for top in range(0, height, rows))
        parts = iter([image]) if rows >= height else map(image.crop, boxes)
        return (np.asarray(part)[..., None] for part in parts) if self.kind else parts

    def orientation(self) -> Any:
        try:
            return self._image.getexif().get(ExifTags.Base.Orientation)
        except Exception:  # Pillow's parser raises all kinds of errors
            self._note("its EXIF data is malformed, so it is read without rotation")
            return 1


class _ArrayRaster(Raster):
    kind = "integer"

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self.size, self.mode = (values.shape[1], values.shape[0]), _MODES[values.shape[2]]

    def strips(self, rows: int) -> Iterator[Any]:
        return (self._values[top : top + rows] for top in range(0, len(self._values), rows))


class _VipsRaster(Raster):
    def __init__(self, source: Path | bytes, loader: str, channels: int | None = None, **options: Any) -> None:
        """`channels` is how many hold the picture and its transparency, if not all do."""
        self._source, self._loader, self._options = source, loader, options
        with _vips_errors():
            image = self._load()
        fields = {name: image.get(name) for name in ("icc-profile-data", "orientation") if image.get_typeof(name)}
        self.profile, self._orientation = fields.get("icc-profile-data"), fields.get("orientation")
        self.pages = image.get_n_pages()
        self._channels = channels or image.bands
        self._dtype = np.dtype(_VIPS_TYPES[image.format])
        self.kind = None if image.format == "uchar" else "float" if self._dtype.kind == "f" else "integer"
        self.size, self.mode = (image.width, image.height), _MODES[self._channels]

    def _load(self) -> Any:
        import pyvips

        # A source, unlike a file name, is never answered from libvips's cache.
        if isinstance(self._source, Path):
            source = pyvips.Source.new_from_file(os.fsencode(self._source))
        else:
            source = pyvips.Source.new_from_memory(self._source)
        load = getattr(pyvips.Image, f"{self._loader}load_source")
        return load(source, access="sequential", fail_on="error", unlimited=True, **self._options)

    def strips(self, rows: int) -> Iterator[Any]:
        import pyvips

        width, height = self.size
        with _vips_errors():
            region = pyvips.Region.new(image := self._load())
            for top in range(0, height, rows):
                data = region.fetch(0, top, width, min(rows, height - top))
                values = np.frombuffer(data, self._dtype).reshape(-1, width, image.bands)[..., : self._channels]
                yield values.copy() if self.kind else from_bytes(values.copy())

    def orientation(self) -> Any:
        return self._orientation


@contextmanager
def _vips_errors() -> Iterator[None]:
    import pyvips

    try:
        yield
    except pyvips.Error as error:
        raise ValueError("; ".join(dict.fromkeys(line.strip() for line in str(error).splitlines()))) from error


def from_bytes(values: np.ndarray) -> Image.Image:
    """From uint8 (height, width, channels)."""
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


@contextmanager
def opened(source: Any, note: Note) -> Iterator[Raster]:
    """From a path, a file's bytes, a PIL image, an array or a tensor. Of a file, only the header is read so far."""
    if isinstance(source, str | Path | bytes):
        with _file(Path(source) if isinstance(source, str) else source, note, None) as raster:
            yield raster
    elif not isinstance(source, Image.Image):
        yield _array(source, note)
    elif content := _unread_file(source):
        with _file(content, note, source) as raster:
            yield raster
    else:
        if hasattr(source, "tag_v2") and not tiff_forms.suits_pillow(source.tag_v2, loaded=True):
            raise ValueError("Pillow misreads this form of TIFF; pass the file's path")
        yield _PillowRaster(source, b"", note)


def plainly_eight_bit(path: Path) -> bool:
    """Whether its first bytes say so, which is much quicker to learn than its header."""
    with path.open("rb") as file:
        start = file.read(25)
    return start.startswith(b"\xff\xd8") or (start.startswith(b"\x89PNG") and start[24:] != b"\x10")


def _unread_file(image: Any) -> bytes | None:
    """The file behind a PIL image that is not loaded yet, in the formats that Pillow does not always read correctly."""
    with _lent_files:
        if image.format not in ("TIFF", "PNG", "AVIF") or not (image.tile and image.fp):
            return None
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        return content


@contextmanager
def _file(source: Path | bytes, note: Note, like: Image.Image | None) -> Iterator[Raster]:
    """`like` is the user's own PIL image of this file, whose frame and `info` count."""
    with ExitStack() as stack:
        # Given a name, Pillow maps an uncompressed file into memory, and scrambles one that is stored on its side.
        file = stack.enter_context(source.open("rb") if isinstance(source, Path) else io.BytesIO(source))
        head = file.read(_HEAD)
        image = _identify(file, source.suffix.lower() if isinstance(source, Path) else "", head)
        raster: Raster
        if image is None:
            tags = tiff_forms.read_tags(file)
            raster = _VipsRaster(source, "tiff", tiff_forms.channels_for_vips(tags))
            tiff_forms.name_extra_channels(tags, note)
            several = raster.pages > 1
        else:
            # Closing frees the pixels, which has to happen before the next large image is let in.
            stack.callback(image.close)
            if like:
                image.seek(like.tell())
                image.info = dict(like.info)
            several = not like and image.format not in _ONE_PICTURE and getattr(image, "is_animated", False)
            raster = _best_reader(image, source, head, note)
        if several:
            note("only the first of its frames or pages is read")
        yield raster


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


def _best_reader(image: Any, source: Path | bytes, head: bytes, note: Note) -> Raster:
    pillow = _PillowRaster(image, head, note)
    raster: Raster = pillow
    if image.format == "TIFF":
        tiff_forms.name_extra_channels(image.tag_v2, note)
        if not tiff_forms.suits_pillow(image.tag_v2):
            raster = _VipsRaster(source, "tiff", tiff_forms.channels_for_vips(image.tag_v2), page=image.tell())
    elif image.format == "PNG" and head[24] == 16 and (not pillow.kind or "transparency" in image.info):
        raster = _VipsRaster(source, "png")
    elif image.format == "AVIF" and b"\0\0\0\x28clap" in head:
        raster = _VipsRaster(source, "heif")
    raster.coding = pillow.coding
    return raster


def _coding(image: Image.Image, head: bytes) -> Coding | None:
    """The colour code points of a HEIC, an AVIF or a PNG. Pillow reads them from neither of the last two."""
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    if image.format == "AVIF" and (box := head.partition(b"colrnclx")[2][:4]):
        return int.from_bytes(box[:2]), int.from_bytes(box[2:])
    if image.format == "PNG" and (chunk := head.partition(b"\0\0\0\x04cICP")[2][:2]):
        return chunk[0], chunk[1]
    return None


def _array(source: Any, note: Note) -> Raster:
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
    if pixels.dtype.kind == "f" and ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all():
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype.str[1:] == "u2":
        return _ArrayRaster(pixels)
    if pixels.dtype != np.uint8:
        raise ValueError("pixels must be uint8, uint16 or floats in [0, 1]; pass images without normalising them")
    return _PillowRaster(from_bytes(pixels), b"", note)
