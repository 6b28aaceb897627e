"""Which forms of TIFF each library is known to read correctly. Both misread some others without an error."""

from collections.abc import Callable
from typing import Any

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_UNSIGNED, _FLOAT = 1, 3
_ALPHA = ((1,), (2,))


def read_tags(file: Any) -> Any:
    """Of the first page, for a file that Pillow cannot open as an image."""
    file.seek(0)
    header = file.read(16).ljust(16, b"\0")
    if header.startswith(b"MM\0+"):
        raise ValueError(_unsupported("a big-endian BigTIFF"))
    tags = ImageFileDirectory_v2(header if header.startswith(b"II+") else header[:8])
    file.seek(tags.next)
    tags.load(file)
    if Tag.ImageWidth not in tags:
        raise ValueError("the TIFF is damaged or truncated")
    return tags


def _form(tags: Any) -> tuple[int, int, int, bool]:
    """The colour model, the bits and type of a value, and whether the channels are stored as planes."""
    bits, number = (max(tags.get(tag, (1,))) for tag in (Tag.BitsPerSample, Tag.SampleFormat))
    return tags.get(Tag.PhotometricInterpretation, _BLACK_IS_ZERO), bits, number, tags.get(Tag.PlanarConfiguration) == 2


def suits_pillow(tags: Any, loaded: bool = False) -> bool:
    """For a file that Pillow opens. Of colour that is `loaded` already, the high byte has to do."""
    model, bits, number, planes = _form(tags)
    if bits <= 8:
        return number == _UNSIGNED and (loaded or model != _RGB or 0 not in tags.get(Tag.ExtraSamples, ()))
    if planes:
        return False
    if model == _BLACK_IS_ZERO:
        return bits <= 16 if number == _UNSIGNED else tags.prefix == b"II"
    return loaded and model == _RGB


def channels_for_vips(tags: Any, note: Callable[[str], None]) -> int:
    """How many channels hold the picture and its transparency. Refuses a form that libvips may misread."""
    model, bits, number, planes = _form(tags)
    if model not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        raise ValueError(_unsupported(f"a {bits}-bit TIFF of the photometric interpretation {model}"))
    if bits not in (8, 16, 32) or number not in (1, 2, 3) or (planes and (bits, number) == (16, _FLOAT)):
        raise ValueError(_unsupported(f"a TIFF of {bits}-bit values in the sample format {number}"))
    if model == _WHITE_IS_ZERO and (number != _UNSIGNED or bits > 16):
        raise ValueError(_unsupported("a min-is-white TIFF of signed, floating-point or 32-bit values"))
    colours, stored = 3 if model == _RGB else 1, tags.get(Tag.SamplesPerPixel, 1)
    # Like Pillow, take an undeclared fourth channel of colour for transparency.
    extra = tags.get(Tag.ExtraSamples, (2,) if stored > colours == 3 else ())
    channels = colours + (extra[:1] in _ALPHA)
    if stored < channels or (stored > channels and model != _RGB):
        raise ValueError(_unsupported(f"a TIFF of {stored} channels that are not red, green and blue"))
    if stored > channels:
        note("a channel that is neither colour nor transparency is left out")
    return channels


def _unsupported(form: str) -> str:
    return f"{form} is not supported; save it as a grey or RGB PNG"
