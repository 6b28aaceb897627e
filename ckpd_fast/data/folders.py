"""Samples from class folders, loose files and Python data sets."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, Subset

from ckpd_fast.data.decoding import Sample

# HEIC is listed so that such photos are read through a Pillow plug-in or refused by name, never passed over.
SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".webp",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".avif",
        ".heic",
        ".heif",
    ]
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})


def normal(text: str) -> str:
    """macOS stores an accent apart from its letter; other systems do not. Both are one name."""
    return unicodedata.normalize("NFC", text)


def entries(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _SYSTEM_FOLDERS)
    return sorted(visible, key=lambda path: normal(path.name))


def image_files(folder: Path) -> list[Path]:
    """All images at any depth, sorted, without hidden files and the ones that operating systems leave."""
    files = []
    for path in entries(folder):
        if path.is_dir():
            files += image_files(path)
        elif path.suffix.lower() in SUFFIXES:
            files.append(path)
    return files


def class_folders(root: Path) -> list[Sample]:
    """`root/CLASS/**/IMAGE`."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    inside = entries(root)
    if loose := [path for path in inside if path.suffix.lower() in SUFFIXES and not path.is_dir()]:
        raise ValueError(f"{loose[0]} is in no class folder; {root} must hold one folder of images for each class")
    classes = {path: image_files(path) for path in inside if path.is_dir()}
    if not classes:
        raise ValueError(f"{root} holds no class folders")
    if empty := [str(path) for path, files in classes.items() if not files]:
        raise ValueError(f"no images in the class folder {', '.join(empty)}")
    return [Sample(file, normal(path.name), str(file)) for path, files in classes.items() for file in files]


def unlabelled(images: Iterable[Any]) -> list[Sample]:
    """Files, folders of them, and images in memory."""
    samples = []
    for index, image in enumerate(images):
        if not isinstance(image, str | Path):
            samples.append(Sample(image, "", f"#{index}"))
        elif not Path(image).is_dir():
            samples.append(Sample(Path(image), "", str(image)))
        elif files := image_files(Path(image)):
            samples += [Sample(file, "", str(file)) for file in files]
        else:
            raise ValueError(f"no images in {image}")
    return samples


def labelled(data: Any, class_names: Sequence[str] | None = None) -> list[Sample]:
    """Class folders, or `(image, label)` pairs. Integer labels index `class_names`, or else the data's `classes`."""
    if isinstance(data, str | Path):
        return class_folders(Path(data))
    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        data = list(data)
    if len(data) == 0:
        raise ValueError("data holds no images")
    whole = data
    while isinstance(whole, Subset):
        whole = whole.dataset
    names = class_names if class_names is not None else getattr(whole, "classes", None)
    return [_sample(data, index, names) for index in range(len(data))]


def _sample(data: Any, index: int, names: Sequence[str] | None) -> Sample:
    item = data[index]
    if isinstance(item, Sample):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"data[{index}] is not an (image, label) pair")
    label = item[1].tolist() if hasattr(item[1], "tolist") else item[1]
    if not isinstance(label, int | str):
        raise TypeError(f"data[{index}] has the label {label!r}; a label is an integer or a string")
    if isinstance(label, int) and names is not None:
        if not 0 <= label < len(names):
            raise ValueError(f"data[{index}] has the label {label}, but there are {len(names)} class names")
        label = names[label]
    return Sample(partial(_image, data, index), normal(str(label)), f"data[{index}]")


def _image(data: Any, index: int) -> Any:
    return data[index][0]
