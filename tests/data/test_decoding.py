import numpy as np
import pytest
import torch
from PIL import Image

from ckpd_fast import limits
from ckpd_fast.config.schema import AugmentSettings
from ckpd_fast.data.augment import DRAWS, augment
from ckpd_fast.data.decoding import Preprocess, Sample
from ckpd_fast.data.folders import class_folders, labelled
from tests.tiny import picture, write_classes

CLEAN = picture("a", 0)
GREY = CLEAN.convert("L")


def pixels(source):
    return Preprocess(16, "bicubic", 1.0)(Sample(source, "", str(source)))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.rotate(90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("x.webp", lambda path: CLEAN.save(path, lossless=True), CLEAN),
        ("grey.png", GREY.save, GREY),
        ("rgba.png", CLEAN.convert("RGBA").save, CLEAN),
        ("clear.png", Image.new("RGBA", (16, 16)).save, Image.new("RGB", (16, 16), "white")),
        ("cmyk.tif", CLEAN.convert("CMYK").save, CLEAN),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save, GREY),
        ("rotated.png", rotated, CLEAN),
    ],
)
def test_files_as_cameras_and_editors_save_them(tmp_path, name, save, expected):
    save(tmp_path / name)
    assert torch.equal(pixels(tmp_path / name), pixels(expected.convert("RGB")))


def test_arrays_and_tensors():
    tensor = pixels(CLEAN)
    for source in (np.asarray(CLEAN), tensor, tensor / 255):
        assert torch.equal(pixels(source), tensor)
    with pytest.raises(ValueError, match="without normalising"):
        pixels(tensor / 64 - 2)


def test_corrupt_and_oversized_images_are_named(tmp_path, monkeypatch):
    CLEAN.save(path := tmp_path / "x.png")
    monkeypatch.setattr(limits, "PIXELS", 255)
    with pytest.raises(ValueError, match=r"x\.png: 16×16 pixels is over the limit"):
        pixels(path)
    monkeypatch.undo()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cannot read the image .*x\.png"):
        pixels(path)


def test_folders_with_litter_and_odd_names(tmp_path):
    write_classes(tmp_path, ["cafe\u0301", "a, b"], 1)
    CLEAN.save(tmp_path / "a, b" / "my photo.JPG")
    for litter in (".DS_Store", "a, b/._x.jpg", "a, b/Thumbs.db", "__MACOSX/a/x.png", ".ipynb_checkpoints/x.png"):
        (tmp_path / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / litter).write_bytes(b"litter")
    found = [(sample.label, sample.source.name) for sample in class_folders(tmp_path)]
    assert found == [("a, b", "0.png"), ("a, b", "my photo.JPG"), ("caf\u00e9", "0.png")]
    (tmp_path / "void").mkdir()
    with pytest.raises(ValueError, match=r"no images in the class folder .*void"):
        class_folders(tmp_path)


def test_datasets_and_subsets(tmp_path):
    from torchvision.datasets import ImageFolder

    subset = torch.utils.data.Subset(ImageFolder(write_classes(tmp_path, "xy", 2)), [3, 0])
    assert [sample.label for sample in labelled(subset)] == ["y", "x"]
    tensors = torch.utils.data.TensorDataset(torch.rand(2, 3, 8, 8), torch.tensor([1, 0]))
    assert [sample.label for sample in labelled(tensors, ["p", "q"])] == ["q", "p"]


@pytest.mark.parametrize("option", [{"crop": 0.3}, {"flip": True}, {"jitter": 0.4}, {"cutout": 0.5}])
def test_a_view_depends_on_its_own_image_and_draws_alone(device, option):
    x, draws = torch.rand(8, 3, 16, 16, device=device), torch.rand(8, DRAWS, device=device)
    views = augment(x, draws, AugmentSettings(**option))
    assert not torch.allclose(views, x) and views.min() >= 0 and views.max() <= 1
    torch.testing.assert_close(augment(x[5:], draws[5:], AugmentSettings(**option)), views[5:])
