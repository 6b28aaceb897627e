"""No image gets another class's name."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from ckpd_fast.data.folders import class_folders, labelled
from tests.tiny import pairs, write_classes


def names(data, class_names=None):
    return "".join(sample.label for sample in labelled(data, class_names))


@pytest.fixture(params=["plain", "transformed"])
def folder(request, tmp_path):
    """An ImageFolder of the classes a, b and c, with any numbering."""
    datasets = pytest.importorskip("torchvision.datasets")
    root = write_classes(tmp_path, "abc", 1)

    def build(numbers=(0, 1, 2), **options):
        class Numbered(datasets.ImageFolder):
            def find_classes(self, directory):
                return list("abc"), dict(zip("abc", numbers, strict=True))

        return Numbered(root, transform=np.asarray if request.param == "transformed" else None, **options)

    return build


@pytest.mark.parametrize("numbers", [(2, 0, 1), (7, 3, 20)])
@pytest.mark.parametrize("transform", [None, torch.tensor, lambda y: 30 - y, lambda y: y + 1])
def test_a_data_sets_own_mapping_is_used(folder, numbers, transform):
    data = folder(numbers, target_transform=transform)
    assert names(data) == "abc" and names(Subset(ConcatDataset([folder(), data]), [5, 0, 3])) == "caa"


def test_a_transform_may_name_the_classes_or_know_only_some(folder):
    assert names(folder(target_transform="xyz".__getitem__)) == "xyz"
    assert names(Subset(folder(target_transform={2: 0, 1: 1}.__getitem__), [1, 2])) == "bc"


def test_merged_classes_need_names(folder):
    for data in (folder(target_transform=lambda y: y % 2), folder((0, 1, 0))):
        with pytest.raises(ValueError, match=r"'a' and 'c' both have the label 0; pass class_names"):
            labelled(data)
        assert names(data, ["x", "y"]) == names(data, {"y": 1, "x": 0}) == names(data, {1: "y", 0: "x"}) == "xyx"


def test_changes_after_the_folder_was_read(folder):
    data = folder()
    data.class_to_idx = {"a": 2, "b": 0, "c": 1}
    assert names(data) == "abc"
    data.classes = list("bca")
    with pytest.raises(ValueError, match="gives other names"):
        labelled(data)
    data = folder()
    data.classes = list("xyz")
    assert names(data) == "xyz"
    data.target_transform = lambda y: 2 - y
    with pytest.raises(ValueError, match="before or after target_transform"):
        labelled(data)


def test_any_data_set_may_have_a_mapping():
    class Pairs(list):
        class_to_idx = {"a": 1, "b": 0}  # noqa: RUF012

    assert names(Pairs((image, "ba".index(label)) for image, label in pairs("ab", 1))) == "ab"


def test_an_image_folder_keeps_its_16_bits(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)).save(tmp_path / "a/x.png")
    (sample,) = labelled(pytest.importorskip("torchvision.datasets").ImageFolder(tmp_path))
    assert sample.picture().getpixel((0, 0)) == (100, 100, 100)
    with pytest.raises(ValueError, match="torchvision's loader would clip"):
        labelled(pytest.importorskip("torchvision.datasets").ImageFolder(tmp_path, np.array))


@pytest.mark.parametrize(
    "parts", [["train", "val"], ["Training", "Test", "notes"], ["seg_train", "seg_test"], ["train"], ["all/train"]]
)
def test_the_parts_of_a_data_set_are_not_classes(tmp_path, parts):
    for part in parts:
        write_classes(tmp_path / part, "ab", 1)
    for data in (tmp_path, pytest.importorskip("torchvision.datasets").ImageFolder(tmp_path)):
        with pytest.raises(ValueError, match=f"such as {tmp_path / parts[0]}$"):
            labelled(data)


@pytest.mark.parametrize(
    "classes", [["train"], ["bus", "train"], ["bus/red", "train/red"], ["toy train/red", "test tube/red"]]
)
def test_a_class_may_be_a_train(tmp_path, classes):
    assert len({sample.label for sample in class_folders(write_classes(tmp_path, classes, 1))}) == len(classes)


def test_a_folder_too_high_and_files_that_are_passed_over_are_named(tmp_path):
    root = write_classes(tmp_path / "photos", "ab", 1)
    with pytest.raises(ValueError, match="level 1 has 1, level 2 has 2"):
        class_folders(tmp_path)
    for name in ("1.cr3", "2.dcm", "labels.txt"):
        (root / "a" / name).touch()
    with pytest.warns(UserWarning, match=r"1\.cr3 .* is skipped, as are 1 more"):
        assert len(class_folders(root)) == 2


def test_folders_within_folders_are_refused_until_the_level_is_named(tmp_path):
    write_classes(tmp_path, ["fruit/apple/red", "fruit/apple/green", "fruit/pear", "cartons/milk"], 1)

    def classes(*arguments, **options):
        return sorted({sample.label for sample in class_folders(tmp_path, *arguments, **options)})

    with pytest.raises(ValueError, match=r"level 1 has 2, level 2 has 3, level 3 has 4\. Name the level"):
        classes()
    assert classes(1) == classes(known=["fruit", "cartons"]) == classes(known=["fruit"]) == ["cartons", "fruit"]
    assert classes(2) == classes(known=["milk", "apple", "pear", "plum"]) == ["apple", "milk", "pear"]
    assert classes(3) == classes(9) == ["green", "milk", "pear", "red"]


def test_a_class_may_keep_some_images_in_folders(tmp_path):
    write_classes(tmp_path, "a", 5)
    write_classes(tmp_path, ["a/more", "a/blurred", "b/images"], 2)
    assert [sample.label for sample in class_folders(tmp_path)] == list(9 * "a" + "bb")


def test_the_folders_of_network_drives_are_no_classes(tmp_path):
    write_classes(tmp_path, ["#", "@", "#recycle/a", "#snapshot", "@Recycle", "$Recycle.Bin", "#/@eaDir"], 1)
    (tmp_path / "lost+found").mkdir(0)
    assert [sample.label for sample in class_folders(tmp_path)] == ["#", "@"]


def test_an_empty_label_is_refused(tmp_path):
    ((image, _),) = pairs("a", 1)
    for data, class_names in (([(image, "")], None), ([(image, " ")], None), ([(image, 0)], [""])):
        with pytest.raises(ValueError, match=r"data\[0\] has an empty label"):
            labelled(data, class_names)
    with pytest.raises(ValueError, match="blank name"):
        labelled(write_classes(tmp_path, " ", 1))
