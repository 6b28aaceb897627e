"""Samples from class folders, loose files and Python data sets."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ckpd_fast.data.datasets import dataset_samples
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.listing import check_level, entries, image_files, image_suffixes, is_folder, leads_back, normal
from ckpd_fast.files import check_name


def class_folders(root: Path) -> list[Sample]:
    """`root/CLASS/**/IMAGE`."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    check_level(root)
    suffixes, classes = image_suffixes(), {}
    owners: dict[Path, Path] = {}
    for path in entries(root):
        if not is_folder(path, suffixes):
            if path.suffix.lower() in suffixes:
                raise ValueError(f"{path} is in no class folder; {root} must hold one folder of images for each class")
        elif not leads_back(path):
            check_name(path.name)
            if normal(path.name) in classes:
                raise ValueError(
                    f"{root} has two class folders called {normal(path.name)!r}, with accents stored differently"
                )
            classes[normal(path.name)] = list(image_files(path, owners))
    if not classes:
        raise ValueError(f"{root} holds no class folders")
    if empty := [str(root / name) for name, files in classes.items() if not files]:
        raise ValueError(f"no images in the class folder {', '.join(empty)}")
    return [Sample(file, name, str(file)) for name, files in classes.items() for file in files]


def unlabelled(images: Iterable[Any]) -> Iterator[Sample]:
    """Files, folders of them, open files, and images in memory, as they are needed."""
    for index, image in enumerate(images):
        if not isinstance(image, str | os.PathLike):
            name = getattr(image, "name", None) if hasattr(image, "read") else None
            yield Sample(_content(image), "", name if isinstance(name, str) else f"#{index}")
        elif not Path(image).is_dir():
            yield Sample(Path(image), "", str(image))
        else:
            file = None
            for file in image_files(Path(image)):
                yield Sample(file, "", str(file))
            if file is None:
                raise ValueError(f"no images in {image}")


def _content(image: Any) -> Any:
    """An open file is read at once, since its owner may close it before its turn."""
    if isinstance(image, io.TextIOBase):
        raise TypeError(f"{getattr(image, 'name', 'a file')} is open as text; open it with 'rb'")
    return (
        image.read() if hasattr(image, "read") else bytes(image) if isinstance(image, bytearray | memoryview) else image
    )


def labelled(data: Any, class_names: Any = None) -> list[Sample]:
    """Class folders, or `(image, label)` pairs. Integer labels index `class_names`, or else the data's own names."""
    return class_folders(Path(data)) if isinstance(data, str | os.PathLike) else dataset_samples(data, class_names)
