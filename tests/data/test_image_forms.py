"""Each form of image gives the picture that a viewer shows, or is refused by name."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, features

from ckpd_fast.data.decoding import Preprocess, Sample, decode, fit_levels
from tests.data.test_ordinary_files import difference, write_png

tifffile = pytest.importorskip("tifffile")

COLOUR = np.random.default_rng(0).integers(0, 256, (24, 40, 3)).astype(np.uint8)
COLOUR[0, :2] = [[0] * 3, [255] * 3]
GREY = COLOUR[..., 0]
WAYS = {"path": lambda path: path, "bytes": lambda path: path.read_bytes(), "opened": Image.open}


def deep(values, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return (values / 255).astype(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return (least + values / 255 * (most - least)).round().astype(dtype)


def rgb(values):
    return values if values.ndim == 3 else values[..., None]


def notes(source):
    found = []
    decode(source, note=found.append)
    return " ".join(found)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_upright(tmp_path, orientation, way):
    for values in (GREY, COLOUR):
        upright = Image.fromarray(values)
        upright.getexif()[274] = orientation
        expected = rgb(np.asarray(ImageOps.exif_transpose(upright)))
        for dtype in ("u1", "u2"):
            for compression in (None, "zlib"):
                tags = [(274, "H", 1, orientation)]
                tifffile.imwrite(tmp_path / "x.tif", deep(values, dtype), compression=compression, extratags=tags)
                assert difference(decode(WAYS[way](tmp_path / "x.tif")), expected) == 0


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("form", ["grey", "white", "colour", "planes"])
def test_every_layout_of_a_tiff(tmp_path, form, dtype):
    values = {"grey": GREY, "white": 255 - GREY, "colour": COLOUR, "planes": COLOUR.transpose(2, 0, 1)}[form]
    options = {"photometric": {"grey": "minisblack", "white": "miniswhite"}.get(form, "rgb")}
    options |= {"planarconfig": "separate"} if form == "planes" else {}
    for order in "<>":
        for storage in ({}, {"compression": "zlib"}, {"tile": (16, 16)}, {"rowsperstrip": 5}, {"bigtiff": True}):
            tifffile.imwrite(tmp_path / "x.tif", deep(values, dtype), byteorder=order, **options, **storage)
            refused = form == "white" and dtype not in ("u1", "u2")
            refused |= form == "planes" and (dtype == "f2" or ("tile" in storage and dtype != "u1"))
            refused |= dtype == "f8" or (order == ">" and "bigtiff" in storage)
            try:
                picture = decode(tmp_path / "x.tif")
            except ValueError as error:
                assert refused and "not supported" in str(error), (order, storage, error)
            else:
                assert difference(picture, COLOUR if values.ndim == 3 else rgb(GREY)) <= 1, (order, storage)


def test_a_tiff_that_pillow_has_already_misread_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", deep(GREY, "u2"), photometric="miniswhite")
    (image := Image.open(tmp_path / "x.tif")).load()
    with pytest.raises(ValueError, match="pass the file's path"):
        decode(image)


def test_further_channels_are_transparency_only_if_the_file_says_so(tmp_path):
    values = deep(np.dstack([COLOUR, 0 * GREY]), "u2")
    tifffile.imwrite(path := tmp_path / "x.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    assert difference(decode(path), 255) == 0
    tifffile.imwrite(path, values, photometric="rgb", extrasamples=["unspecified"])
    assert difference(decode(path), COLOUR) == 0 and "left out" in notes(path)
    for channels in (2, 5):
        tifffile.imwrite(path, np.ones((8, 8, channels), "u2"), photometric="minisblack", planarconfig="contig")
        with pytest.raises(ValueError, match="not supported"):
            decode(path)


def test_transparency_in_a_16_bit_png(tmp_path):
    values = np.dstack([GREY.astype(np.uint16) * 16, np.where(GREY > 99, 65535, 0)]).astype(">u2")
    write_png(tmp_path / "x.png", (row.tobytes() for row in values), 40, 24, 16, 4)
    assert difference(decode(tmp_path / "x.png"), rgb(np.where(GREY > 99, GREY, 255))) <= 1
    Image.fromarray(deep(GREY, "u2")).save(tmp_path / "x.png", transparency=0)
    assert difference(decode(tmp_path / "x.png"), rgb(np.where(GREY > 0, GREY, 255))) == 0


def test_a_truncated_deep_image_is_refused(tmp_path):
    write_png(tmp_path / "x.png", (row.astype(">u2").tobytes() for row in deep(COLOUR, "u2")), 40, 24, 16, 2)
    with pytest.raises(ValueError, match="cannot read the image cut"):
        Sample((tmp_path / "x.png").read_bytes()[:900], "", "cut").picture()


def coded(form, primaries, curve, colour=(200, 90, 60)):
    """A flat image whose file declares these H.273 code points."""
    image, file = Image.new("RGB", (64, 64), colour), io.BytesIO()
    if form == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
        image.save(file, form, quality=100, chroma=444, color_primaries=primaries, transfer_characteristics=curve)
        return file.getvalue()
    if form == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    image.save(file, form, quality=100)
    content = file.getvalue()
    if form == "PNG":
        chunk = b"cICP" + bytes([primaries, curve, 0, 1])
        return content[:33] + struct.pack(">I", 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    at = content.index(b"colrnclx") + 8
    return content[:at] + struct.pack(">HH", primaries, curve) + content[at + 4 :]


@pytest.mark.parametrize("form", ["HEIF", "AVIF", "PNG"])
def test_wide_colours_are_converted_and_hdr_is_refused(form):
    assert difference(decode(coded(form, 1, 13)), (200, 90, 60)) <= 2
    # sRGB's red, in Display P3 and in BT.2020.
    assert difference(np.asarray(decode(coded(form, 12, 13, (234, 51, 35)))) / 255.0, (1, 0, 0)) < 0.06
    assert difference(np.asarray(decode(coded(form, 9, 13, (207, 74, 34)))) / 255.0, (1, 0, 0)) < 0.06
    for curve, name in ((16, "PQ"), (18, "HLG")):
        with pytest.raises(ValueError, match=name):
            decode(coded(form, 9, curve))


@pytest.mark.parametrize("way", WAYS)
def test_an_avif_is_cropped_to_its_box(tmp_path, way):
    if not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    image = Image.new("RGB", (64, 64), "blue")
    image.paste("red", (8, 8, 56, 56))
    image.getexif()[274] = 3
    image.save(file := io.BytesIO(), "AVIF", quality=100, exif=image.getexif())
    # The box of the half turn becomes a centred crop of 32×16, and all that holds it or points past it moves.
    content = bytearray(file.getvalue())
    clap = struct.pack(">I4s8I", 40, b"clap", 32, 1, 16, 1, 0, 1, 0, 1)
    at = content.index(b"irot") - 4
    for place in [content.index(name) - 4 for name in (b"meta", b"iprp", b"ipco")] + [content.index(b"iloc") + 18]:
        struct.pack_into(">I", content, place, struct.unpack_from(">I", content, place)[0] + len(clap) - 9)
    content[at : at + 9] = clap
    (tmp_path / "x.avif").write_bytes(content)
    picture = decode(WAYS[way](tmp_path / "x.avif"))
    assert picture.size == (32, 16) and difference(picture, (255, 0, 0)) <= 3


def test_what_is_passed_over_is_named(tmp_path):
    image = Image.fromarray(COLOUR)
    for name in ("x.tif", "x.gif", "x.png", "x.webp"):
        image.save(tmp_path / name, save_all=True, append_images=[image.rotate(180)])
        assert "first of its frames" in notes(tmp_path / name)
    image.save(tmp_path / "x.png", icc_profile=b"damaged")
    with pytest.warns(UserWarning, match="photo: its colour profile"):
        Preprocess(8, "bicubic", None)(Sample(tmp_path / "x.png", "", "photo"))
    for name in ("x.tif", "x.gif", "x.png", "x.webp", "x.jpg"):
        image.save(tmp_path / name)
        assert notes(tmp_path / name) == ""


@pytest.mark.parametrize("kind", ["grey.png", "colour.png", "float.tif", "signed.tif", "array"])
def test_equal_values_are_equally_bright(tmp_path, kind):
    samples = []
    for name, speck in (("a", 16_000), ("b", 16_400), ("c", 0)):
        values, path = np.full((8, 8, 3), 16_000, np.uint16), tmp_path / f"{name}{kind}"
        values[0, 0] = speck
        if kind == "colour.png":
            write_png(path, (row.astype(">u2").tobytes() for row in values), 8, 8, 16, 2)
        elif kind == "grey.png":
            Image.fromarray(values[..., 0]).save(path)
        elif kind != "array":
            tifffile.imwrite(path, values[..., 0].astype("f4" if kind == "float.tif" else "i2") - 100)
        samples.append(Sample(values if kind == "array" else path, "", name))
    with warnings.catch_warnings(action="error"):
        pixels = Preprocess(8, "nearest", None, levels=fit_levels({}, samples)).batch(samples)
    assert pixels[:, :, 1:].unique().tolist() == [249 if kind.endswith("tif") else 62]


def test_a_scale_that_would_lose_the_picture_is_refused():
    sample = Sample(np.full((8, 8), 3000, np.uint16), "", "x")
    with pytest.raises(ValueError, match=r"x: 100.0% of its values lie outside .* 0 to 1023"):
        Preprocess(8, "nearest", None, levels={"integer": [0, 1023]})(sample)
    with pytest.raises(ValueError, match="x: it would be nearly black"):
        Preprocess(8, "nearest", None)(sample)
    dim = [Sample(GREY.astype(np.uint16), name, name) for name in "ab"]
    with pytest.raises(ValueError, match="from 0 to 255, and would be nearly blank"):
        fit_levels({"integer": [0, 65535]}, dim)


@pytest.mark.parametrize(("offset", "hot"), [(0, 65535), (29_000, 29_000)], ids=["hot pixel", "thermal"])
def test_the_first_scale_keeps_the_contrast(offset, hot):
    values = offset + 4 * np.tile(GREY, (2, 2)).astype(np.uint16)
    values[5, 5] = hot
    picture = np.asarray(decode(values, fit_levels({}, [Sample(values, "a", "x")])))
    assert picture.std() > 0.45 * GREY.std()


@pytest.mark.parametrize("way", WAYS)
def test_16_bit_colour_that_pillow_would_darken_is_refused(tmp_path, way):
    twelve_bits = (COLOUR / 255 * 4095).round().astype(">u2").tobytes()
    (path := tmp_path / "x.ppm").write_bytes(b"P6 40 24 4095\n" + twelve_bits)
    assert difference(decode(WAYS[way](path)), COLOUR) == 0
    path.write_bytes(b"P6 40 24 65535\n" + twelve_bits)
    Image.fromarray(COLOUR).save(tmp_path / "x.sgi", bpc=2)
    Image.fromarray(COLOUR).save(file := io.BytesIO(), "JPEG2000", no_jp2=True)
    (tmp_path / "x.j2k").write_bytes(file.getvalue()[:42] + b"\x0f\1\1" * 3 + file.getvalue()[51:])
    for name in ("x.ppm", "x.sgi", "x.j2k"):
        with pytest.raises(ValueError, match=r"a 16-bit \w+ file .* save it as a PNG"):
            decode(WAYS[way](tmp_path / name))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "backdrop"), [(255, 128), (240, 128), (0, 255), (128, 255)])
def test_a_shape_on_transparency_is_kept(mode, ink, backdrop):
    shape = Image.fromarray(np.dstack([np.full_like(COLOUR, ink), 255 * (GREY > 99).astype(np.uint8)]))
    shape.convert(mode).save(file := io.BytesIO(), "PNG")
    assert difference(decode(file.getvalue()), rgb(np.where(GREY > 99, ink, backdrop))) == 0
    assert difference(decode(file.getvalue(), grey_backdrop=False), rgb(np.where(GREY > 99, ink, 255))) == 0
