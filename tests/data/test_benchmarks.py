"""Small trees in the real layouts. With CKPD_SPLITS set to the standard lists, the same at full size."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from ckpd_fast.data.benchmark import DataSettings, load_benchmark
from tests.tiny import picture

SAVED_AS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("/", "\\").replace("\n", "\r\n"),
    "untidy": lambda text: "\n" + text.replace("\n", " \n\n").rstrip(),
}


def write(path, lines, style="clean"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(SAVED_AS[style]("".join(f"{line}\n" for line in lines)).encode())


def touch(paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def cifar(root, train, test, style="clean"):
    """`train` and `test` are (class, file name) pairs. Returns the line that lists each training image."""
    folder, classes = root / "cifar-100-python", sorted({label for label, _ in train})
    folder.mkdir(parents=True)
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": classes}, 2))
    for name, rows in (("train", train), ("test", test)):
        data = np.zeros((len(rows), 3072), np.uint8)
        data[0] = np.asarray(picture("a", 0).resize((32, 32))).transpose(2, 0, 1).flatten()
        (folder / name).write_bytes(pickle.dumps({"data": data, "fine_labels": [classes.index(c) for c, _ in rows]}))
    return list(map(str, range(len(train))))


def cub(root, train, test, style="clean"):
    folder, names = root / "CUB_200_2011", [f"{label}/{name}" for label, name in train + test]
    touch(folder / "images" / name for name in names)
    write(folder / "images.txt", (f"{i} {name}" for i, name in enumerate(names, 1)), style)
    write(folder / "train_test_split.txt", (f"{i + 1} {int(i < len(train))}" for i in range(len(names))), style)
    return [f"CUB_200_2011/images/{name}" for name in names[: len(train)]]


def mini(root, train, test, style="clean"):
    touch(root / "images" / name for _, name in train + test)
    for part, rows in (("train", train), ("test", test)):
        write(root / "split" / f"{part}.csv", ["filename,label", *(f"{name},{label}" for label, name in rows)], style)
    return [f"MINI-ImageNet/train/{label}/{name}" for label, name in train]


def folders(root, train, test, style="clean"):
    touch(root / part / label / name for part, rows in (("train", train), ("test", test)) for label, name in rows)
    return [f"train/{label}/{name}" for label, name in train]


TRAIN = [(label, f"{label}{index}.jpg") for label in "abcd" for index in range(10)]
TEST = [(label, f"{label}-test.jpg") for label in "abcd"]


def load(root, seed=0, **settings):
    return load_benchmark(DataSettings(root=str(root), **settings), seed)


def listed(root, layout=folders, sessions=(range(20), (20, 21), (35, 36)), style="clean", test=TEST, **settings):
    lines = layout(root, TRAIN, test, style)
    for number, rows in enumerate(sessions, 1):
        write(root / "lists" / f"session_{number}.txt", (lines[row] for row in rows), style)
    return load(root, splits=str(root / "lists"), **settings)


def labels(sessions):
    return ["".join(sample.label for sample in session) for session in sessions]


@pytest.mark.parametrize("style", SAVED_AS)
@pytest.mark.parametrize("layout", [cifar, cub, mini, folders])
def test_layouts_and_lists(tmp_path, layout, style):
    benchmark = listed(tmp_path, layout, style=style)
    assert labels(benchmark.sessions) == ["a" * 10 + "b" * 10, "cc", "dd"]
    assert labels(benchmark.held_out) == ["ab", "c", "d"]
    assert re.search(r"(^3|d)5(\.jpg)?$", benchmark.sessions[2][0].name)


def test_cifar_pixels_are_unpacked(tmp_path):
    assert np.array_equal(listed(tmp_path, cifar).sessions[0][0].source, picture("a", 0).resize((32, 32)))


def test_cifar_downloads_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.CIFAR100", lambda root, download: download and cifar(root, TRAIN, TEST))
    assert len(load(tmp_path / "new", name="cifar100", base_classes=2, way=1).sessions) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sessions": [range(20), (20, 0)]}, r"session_2.txt, line 2: .* also listed in .*session_1.txt, line 1"),
        ({"sessions": [range(19), (20, 19)]}, "its class 'b' belongs to session_1.txt"),
        ({"sessions": [range(20), ()]}, "session_2.txt lists no images"),
        ({"layout": mini, "test": []}, "test.csv lists no images"),
        ({"layout": mini, "test": TEST[:3]}, "no test image for the class 'd'"),
    ],
)
def test_overlaps_and_gaps_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        listed(tmp_path, **options)


def test_a_copy_divided_by_class_is_divided_anew_by_the_tables_beside_the_lists(tmp_path):
    root, lists = tmp_path / "copy", tmp_path / "lists"
    touch(root / ("train" if label < "c" else "test") / label / name for label, name in TRAIN + TEST)
    write(lists / "session_1.txt", [f"MINI-ImageNet/train/{label}/{name}" for label, name in TRAIN[10:30]], "clean")
    with pytest.raises(ValueError, match="have no class in common"):
        load(root, splits=str(lists))
    for part, rows in (("train", TRAIN), ("test", TEST)):
        write(lists / f"{part}.csv", ["filename,label", *(f"{name},{label}" for label, name in rows)], "clean")
    benchmark = load(root, splits=str(lists))
    assert labels(benchmark.sessions) == ["b" * 10 + "c" * 10]
    assert [sample.source for sample in benchmark.held_out[0]] == [
        root / "train/b/b-test.jpg",
        root / "test/c/c-test.jpg",
    ]
    touch([root / "train/a/b0.jpg"])
    with pytest.raises(ValueError, match=r"line 12: both .* are called b0\.jpg"):
        load(root, splits=str(lists))


def test_validation_images_are_neither_trained_on_nor_from_the_test_set(tmp_path):
    benchmark = listed(tmp_path, eval="val")
    trained, scored = (
        {s.name for session in part for s in session} for part in (benchmark.sessions, benchmark.held_out)
    )
    assert scored and not trained & scored and not any("-test" in Path(name).name for name in scored)
    assert labels(benchmark.sessions)[1:] == ["cc", "dd"]


def test_without_lists_the_seed_draws_the_shots(tmp_path):
    folders(tmp_path, TRAIN, TEST)
    first, again, other = (load(tmp_path, seed, base_classes=2, way=2, shot=3).sessions for seed in (0, 0, 1))
    assert first == again and first[0] == other[0] and first[1] != other[1]
    assert labels(first)[1] == "cccddd"


@pytest.mark.skipif("CKPD_SPLITS" not in os.environ, reason="set CKPD_SPLITS to the folder of standard lists")
@pytest.mark.parametrize(
    ("name", "layout", "classes"),
    [("cifar100", cifar, [60] + [5] * 8), ("cub200", cub, [100] + [10] * 10), ("mini_imagenet", mini, [60] + [5] * 8)],
)
def test_the_standard_lists(tmp_path, name, layout, classes):
    folder = Path(os.environ["CKPD_SPLITS"], name)
    lists = [(folder / f"session_{number + 1}.txt").read_text().split() for number in range(len(classes))]
    if layout is cifar:
        # Row numbers do not say their class, so each list's rows are dealt among its own classes.
        known = {int(row): f"{n}-{i % classes[n]}" for n, rows in enumerate(lists) for i, row in enumerate(rows)}
        train = [(known.get(row, "0-0"), f"{row}.jpg") for row in range(50_000)]
    else:
        train = [tuple(line.split("/")[-2:]) for lines in lists for line in lines]
    layout(tmp_path, train, [(label, f"{label}.jpg") for label in dict(train)])
    sessions = load(tmp_path, splits=str(folder)).sessions
    assert list(map(len, sessions)) == list(map(len, lists))
    assert [len({sample.label for sample in session}) for session in sessions] == classes


def test_imagenet_r_has_all_images_of_each_class_in_pilots_order(tmp_path):
    from ckpd_fast.config.loading import load_config
    from tests.tiny import write_classes

    for part, count in (("train", 7), ("test", 1)):
        write_classes(tmp_path / "imagenet-r" / part, [f"n{number:02}" for number in range(100)], count)
    sessions = load_benchmark(load_config("imagenet-r", {"data.root": str(tmp_path)}).data, 0).sessions
    assert [len(session) for session in sessions] == [140] * 5
    # The order of 100 classes that iCaRL's seed, 1993, gives.
    assert list(dict.fromkeys(sample.label for sample in sessions[0]))[:5] == ["n68", "n56", "n78", "n08", "n23"]
