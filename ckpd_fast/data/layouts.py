"""The benchmark data sets, each in its usual layouts."""

import csv
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ckpd_fast import limits
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.folders import class_folders
from ckpd_fast.data.listing import entries, image_files, normal
from ckpd_fast.data.splits import session_lists
from ckpd_fast.text import numbered_lines


@dataclass(frozen=True)
class Parts:
    train: list[Sample]
    held_out: list[Sample] | None
    """The part that was asked for, `val` or `test`; None if the layout has no `val`."""


def read_parts(name: str, root: Path | None, part: str, splits: Path | None = None, level: int | None = None) -> Parts:
    """Read the data under `root` in whichever layout it has. Without any, `digits` and `cifar100` supply their own.

    `splits` is the folder of session lists. Its `train.csv` and `test.csv` divide images that have no division yet.
    """
    if splits:
        session_lists(splits)  # before any download
    if root is None and name == "digits":
        return _with_test(*_digits(), part)
    if name == "cifar100":
        root = _fetch_cifar(root)
    if root is None:
        raise ValueError(f"the data set {name!r} needs --data DIR")
    if not root.is_dir():
        raise ValueError(f"--data {root} is not a folder")
    for folder in (root, root / "cifar-100-python", root / "CUB_200_2011", root / "miniimagenet", root / "imagenet-r"):
        if (folder / "train").is_dir():
            if _divided_by_class(folder):
                if not (tables := _tables(folder, splits)):
                    raise ValueError(
                        f"{folder / 'train'} and {folder / 'test'} have no class in common, as in copies made for "
                        "meta-learning. Pass --splits with a train.csv and a test.csv that divide each class's "
                        "images, such as CEC's index_list/mini_imagenet"
                    )
                return _with_test(*_listed_parts(tables, folder), part)
            if part == "test" or (folder / part).is_dir():
                return Parts(class_folders(folder / "train", level), class_folders(folder / part, level))
            return Parts(class_folders(folder / "train", level), None)
        for marker, read in (("meta", _cifar), ("images.txt", _cub)):
            if (folder / marker).is_file():
                return _with_test(*read(folder), part)
        if (folder / "split/train.csv").is_file():
            return _with_test(*_listed_parts(folder / "split", folder), part)
    if tables := _tables(root, splits):
        return _with_test(*_listed_parts(tables, root), part)
    raise ValueError(
        f"{root} is in no known layout. Expected train/ and {part}/ class folders, cifar-100-python/, "
        "CUB_200_2011/ with images.txt, or images/ with split/train.csv and split/test.csv"
    )


def _with_test(train: list[Sample], test: list[Sample], part: str) -> Parts:
    return Parts(train, test if part == "test" else None)


def _digits() -> tuple[list[Sample], list[Sample]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pairs = enumerate(zip(digits.images / 16, digits.target, strict=True))
    samples = [Sample(image, str(label), str(row)) for row, (image, label) in pairs]
    return samples[:1200], samples[1200:]


def _fetch_cifar(root: Path | None) -> Path:
    """Download into a folder that is missing or empty. One process of a machine does, and the others wait."""
    import torch.hub

    folder = root or Path(torch.hub.get_dir()) / "datasets"
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"ckpd-{name}.lock"), mode=0o666):
        # The archive alone is what a stopped download leaves.
        if root is None or not root.exists() or {path.name for path in root.iterdir()} <= {"cifar-100-python.tar.gz"}:
            from torchvision.datasets import CIFAR100

            try:
                CIFAR100(folder, download=True)
            except (OSError, RuntimeError) as error:
                raise ValueError(
                    f"CIFAR-100 could not be downloaded to {folder} ({error}); pass a copy with --data"
                ) from error
    return folder


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR-100 is distributed as pickles. This reads their arrays and lists, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _cifar(folder: Path) -> tuple[list[Sample], list[Sample]]:
    def load(name: str, *keys: str) -> list[Any]:
        try:
            with (folder / name).open("rb") as file:
                content = _ArrayUnpickler(file, encoding="latin1").load()
            return [content[key] for key in keys]
        except (pickle.UnpicklingError, EOFError, KeyError) as error:
            raise ValueError(f"{folder / name} is not a whole CIFAR-100 file: {error}") from error

    def samples(name: str) -> list[Sample]:
        data, labels = load(name, "data", "fine_labels")
        images = np.asarray(data).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return [Sample(images[row], classes[label], str(row)) for row, label in enumerate(labels)]

    (classes,) = load("meta", "fine_label_names")
    return samples("train"), samples("test")


def _cub(folder: Path) -> tuple[list[Sample], list[Sample]]:
    def table(name: str) -> dict[str, str]:
        rows = [(number, line.split(maxsplit=1)) for number, line in numbered_lines(folder / name)]
        if short := [number for number, cells in rows if len(cells) != 2]:
            raise ValueError(f"{folder / name}, line {short[0]}: expected an image number and a value")
        if not rows:
            raise ValueError(f"{folder / name} is empty")
        return {cells[0]: cells[1] for _, cells in rows}

    is_train = table("train_test_split.txt")
    parts: dict[str, list[Sample]] = {"1": [], "0": []}
    for number, relative in table("images.txt").items():
        if is_train.get(number) not in parts:
            raise ValueError(f"{folder / 'train_test_split.txt'} gives no 0 or 1 for image {number}")
        path = folder / "images" / relative.replace("\\", "/")
        parts[is_train[number]].append(Sample(path, normal(path.parent.name), str(path)))
    return parts["1"], parts["0"]


def _divided_by_class(folder: Path) -> bool:
    if not (folder / "test").is_dir():
        return False
    train, test = ({normal(p.name) for p in entries(folder / part) if p.is_dir()} for part in ("train", "test"))
    return bool(train and test) and train.isdisjoint(test)


def _tables(root: Path, splits: Path | None) -> Path | None:
    """The folder with `train.csv` and `test.csv`."""
    folders = filter(None, (root / "split", splits))
    return next((f for f in folders if (f / "train.csv").is_file() and (f / "test.csv").is_file()), None)


def _listed_parts(tables: Path, root: Path) -> tuple[list[Sample], list[Sample]]:
    """A listed image lies in `root/images`, or else anywhere under `root` with that file name."""

    @cache
    def by_name() -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in image_files(root):
            found.setdefault(normal(path.name), []).append(path)
        return found

    def find(name: str) -> list[Path]:
        return [path] if (path := root / "images" / name).is_file() else by_name().get(normal(name), [])

    return _listed(tables / "train.csv", find), _listed(tables / "test.csv", find)


def _listed(table: Path, find: Callable[[str], list[Path]]) -> list[Sample]:
    """The rows under a `filename,label` header. Spreadsheets also save it with semicolons or tabs."""
    samples = []
    header: list[str] = []
    for number, line in numbered_lines(table):
        if not header:
            delimiter = max(",;\t", key=line.count)
        limits.check(f"{table}, line {number}", len(line), csv.field_size_limit(), "characters")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        if not header:
            names = [cell.lower() for cell in cells]
            header = names if {"filename", "label"} <= set(names) else []
        elif any(cells):
            row = dict(zip(header, cells, strict=False))
            if not row.get("filename") or not row.get("label"):
                raise ValueError(f"{table}, line {number}: expected a filename and a label, found {line!r}")
            if len(found := find(row["filename"].replace("\\", "/"))) != 1:
                fault = f"both {found[0]} and {found[1]} are" if found else "there is no image"
                raise ValueError(f"{table}, line {number}: {fault} called {row['filename']}")
            (path,) = found
            samples.append(Sample(path, normal(row["label"]), str(path)))
    if not header:
        raise ValueError(f"{table} has no header with the columns filename and label")
    if not samples:
        raise ValueError(f"{table} lists no images")
    return samples
