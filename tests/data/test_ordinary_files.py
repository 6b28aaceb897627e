"""Scientific and phone images, links, odd names, and data sets that could merge classes."""

import io
import os
import struct
import subprocess
import sys
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms
from torch.utils.data import ConcatDataset, Subset

from ckpd_fast import limits
from ckpd_fast.data import layouts
from ckpd_fast.data.decoding import decode
from ckpd_fast.data.folders import class_folders, labelled
from tests.tiny import pairs, picture, write_classes

RAMP = np.linspace(0, 1, 32 * 32 * 3).reshape(32, 32, 3)


def difference(image, expected):
    return np.abs(np.asarray(image, float) - expected).max()


def write_png(path, rows, width, height, depth, colour):
    """Pillow writes no 16-bit colour, and would hold a large image in this process."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    packer = zlib.compressobj(1)
    body = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", body) + chunk(b"IEND", b""))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", ["grey.png", "grey.tif", "colour.png", "array"])
def test_few_bits_in_sixteen_keep_the_picture(tmp_path, bits, kind):
    ramp = RAMP[..., :1] if kind.startswith("grey") else RAMP
    values, source = (ramp * (2**bits - 1)).round().astype(np.uint16), tmp_path / kind
    if kind == "colour.png":
        write_png(source, (row.astype(">u2").tobytes() for row in values), 32, 32, 16, 2)
    elif kind != "array":
        Image.fromarray(values[..., 0]).save(source)
    assert difference(decode(values if kind == "array" else source), 255 * ramp) <= 1.5


@pytest.mark.parametrize("suffix", ["jp2", "tga", "pnm", "pcx", "sgi", "TIFF", "jfif", "heic"])
def test_every_format_is_read(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    (tmp_path / "a").mkdir()
    Image.fromarray((255 * RAMP).astype(np.uint8)).save(tmp_path / "a" / f"x.{suffix}", quality=98)
    (sample,) = class_folders(tmp_path)
    assert difference(decode(sample.source), 255 * RAMP) < 8


def test_heic_without_its_plug_in_names_it(tmp_path):
    (tmp_path / "x.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    code = "import sys; sys.modules['pillow_heif'] = None\n"
    code += "from ckpd_fast.data.decoding import decode; decode('x.heic')"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "pip install pillow-heif" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("exif", [b"junk", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09\x01\x12"])
def test_malformed_exif_is_read_unrotated(tmp_path, exif):
    picture("a", 0).save(tmp_path / "bad.jpg", exif=b"Exif\0\0" + exif)
    picture("a", 0).save(tmp_path / "good.jpg")
    assert decode(tmp_path / "bad.jpg").tobytes() == decode(tmp_path / "good.jpg").tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_embedded_profile_is_converted(tmp_path, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With the tags of two primaries exchanged, the stored red channel means blue.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    Image.new(mode, (4, 4), (200, 90, 10)).save(tmp_path / "x.png", icc_profile=swapped)
    assert difference(decode(tmp_path / "x.png"), (10, 90, 200)) <= 2
    Image.new(mode, (4, 4), (200, 90, 10)).save(tmp_path / "x.png", icc_profile=b"damaged")
    assert difference(decode(tmp_path / "x.png"), (200, 90, 10)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("depth", "colour", "size"), [(8, 6, 4), (16, 0, 2)], ids=["RGBA", "16-bit"])
def test_the_largest_image_fits_in_a_gigabyte(tmp_path, depth, colour, size):
    assert limits.PIXELS == 15_000 * 10_000
    write_png(tmp_path / "x.png", [b"\xff" * 15_000 * size] * 10_000, 15_000, 10_000, depth, colour)
    code = """if True:
        import torch
        from ckpd_fast.data.decoding import Preprocess, Sample
        from ckpd_fast.measure.meter import measure
        torch.set_num_threads(2)
        with measure(torch.device("cpu")) as reading:
            assert (Preprocess(16, "bicubic", 1.0).batch([Sample("x.png", "", "")] * 2) == 255).all()
        print(reading.peak_bytes)
    """
    assert 2e7 < int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)) < 7.5e8


@pytest.mark.parametrize("name", ["b", "a/more", "a/1.png"])
def test_a_dangling_link_is_named(tmp_path, name):
    (write_classes(tmp_path, "a", 1) / name).symlink_to("gone")
    with pytest.raises(ValueError, match=f"{name} is a link to gone"):
        class_folders(tmp_path)


@pytest.mark.parametrize(("name", "target"), [("a/up", ".."), ("a/here", "."), ("a/top", "../.."), ("c", ".")])
def test_a_link_to_a_parent_is_named_and_each_image_read_once(tmp_path, name, target):
    (write_classes(tmp_path / "data", "ab", 2) / name).symlink_to(target)
    with pytest.warns(UserWarning, match=name):
        assert [sample.label for sample in class_folders(tmp_path / "data")] == list("aabb")


def test_other_links_are_followed_but_give_no_image_two_classes(tmp_path):
    write_classes(tmp_path / "elsewhere", "x", 2)
    (write_classes(tmp_path / "data", "a", 1) / "b").symlink_to("../elsewhere/x")
    assert [sample.label for sample in class_folders(tmp_path / "data")] == list("abb")
    (tmp_path / "data/a/too").symlink_to("../b")
    with pytest.raises(ValueError, match="are in both"):
        class_folders(tmp_path / "data")


def test_names_that_are_not_utf8_and_a_cp1252_pipe(recipes, tmp_path, monkeypatch):
    from tests.training.test_processes import command

    odd, data = os.fsdecode(b"caf\xe9"), write_classes(tmp_path / "data", ["a", "猫"], 2)
    train = ["train", data, "--preset", recipes["prototype"], "--set=base.steps=1", "--out"]
    (data / "a").rename(data / odd)
    assert "caf\\xe9" in command(*train, tmp_path / "model")
    (data / odd).rename(data / "a")
    (data / "a/0.png").rename(data / "a" / f"{odd}.png")
    assert "caf\\xe9" in command(*train, tmp_path / odd)
    assert command(*train, tmp_path / "model") == 0
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "cp1252", write_through=True))
    assert command("predict", tmp_path / "model", data) == 0
    assert [line.split(",")[1] for line in raw.getvalue().decode().splitlines()[1:]] == ["a", "a", "猫", "猫"]


def test_classes_never_merge_by_accident(tmp_path):
    from torchvision.datasets import ImageFolder

    numbered = [(image, "ab".index(label)) for image, label in pairs("ab", 1)]
    for names in (["cat", "cat"], ["é", "e\u0301"]):
        with pytest.raises(ValueError, match="merge two classes"):
            labelled(numbered, names)
    both = ConcatDataset([ImageFolder(write_classes(tmp_path / names, names, 1)) for names in ("ab", "cd")])
    assert [sample.label for sample in labelled(both)] == list("abcd")
    assert [sample.label for sample in labelled(Subset(both, [3, 0]) + both.datasets[1])] == list("dacd")


def test_one_process_downloads_and_the_others_wait(tmp_path, monkeypatch):
    downloads, seen = [], []

    def download(folder, download):
        downloads.append(folder)
        (folder / "cifar-100-python").mkdir(parents=True)
        time.sleep(0.2)
        (folder / "cifar-100-python/train").touch()

    def fetch():
        seen.append((layouts._fetch_cifar(tmp_path / "cifar") / "cifar-100-python/train").exists())

    monkeypatch.setattr("torchvision.datasets.CIFAR100", download)
    ranks = [threading.Thread(target=fetch) for _ in range(3)]
    for rank in ranks:
        rank.start()
        time.sleep(0.05)
    for rank in ranks:
        rank.join()
    assert (len(downloads), seen) == (1, [True] * 3)
