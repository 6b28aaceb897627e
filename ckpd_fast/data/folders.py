"""Samples from class folders, loose files and Python data sets."""

import bisect
import io
import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ckpd_fast.data.decoding import Sample
from ckpd_fast.files import check_name

# These need a Pillow plug-in. They are listed so that such photos are read or refused by name, never passed over.
_PLUG_INS = {".heic", ".heif", ".hif", ".avif", ".jxl"}
# Pillow knows these too, but they are icons, documents, films or data, which lie beside pictures without being any.
_NOT_PICTURES = {"ICO", "ICNS", "CUR", "EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR", "IPTC"}
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})


def normal(text: str) -> str:
    """macOS stores an accent apart from its letter; other systems do not. Both are one name."""
    return unicodedata.normalize("NFC", text)


def entries(folder: Path) -> Iterator[Path]:
    names = (path.name for path in folder.iterdir())
    visible = (name for name in names if not name.startswith(".") and name not in _SYSTEM_FOLDERS)
    return (folder / name for name in sorted(visible, key=normal))


def _suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return (
        _PLUG_INS
        | {".mpo"}
        | {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_PICTURES}
    )


def _is_folder(path: Path, suffixes: set[str]) -> bool:
    """Refuses a broken link that may have stood for an image or for a folder of them."""
    if path.is_dir():
        return True
    if (path.suffix.lower() in suffixes or not path.suffix[1:].isalpha()) and not path.exists():
        raise ValueError(f"{path} is a link to {path.readlink()}, which does not exist")
    return False


def _leads_back(link: Path) -> bool:
    """Whether this is a link to a folder that holds it. It is then named in a warning."""
    target = link.resolve() if link.is_symlink() else None
    if back := target is not None and any(
        parent.resolve().is_relative_to(target) for parent in link.absolute().parents
    ):
        warnings.warn(f"{link} is a link to a folder that holds it, and is passed over", stacklevel=1)
    return back


def image_files(folder: Path, owners: dict[Path, Path] | None = None) -> Iterator[Path]:
    """All images at any depth, sorted, without hidden files and the ones that operating systems leave.

    A folder that links make reachable twice is read once. `owners` says from which class each one was read.
    Without it, a broken link is left for the reader to name.
    """
    suffixes, seen = _suffixes(), {} if owners is None else owners

    def walk(current: Path) -> Iterator[Path]:
        if (real := current.resolve()) in seen:
            if seen[real] != folder:
                raise ValueError(f"through a link, the images of {current} are in both {seen[real]} and {folder}")
            return
        seen[real] = folder
        for path in entries(current):
            if owners is None and path.suffix.lower() in suffixes and not path.is_dir():
                yield path
            elif _is_folder(path, suffixes):
                yield from () if _leads_back(path) else walk(path)
            elif path.suffix.lower() in suffixes:
                yield path

    return walk(folder)


def class_folders(root: Path) -> list[Sample]:
    """`root/CLASS/**/IMAGE`."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    suffixes, classes = _suffixes(), {}
    owners: dict[Path, Path] = {}
    for path in entries(root):
        if not _is_folder(path, suffixes):
            if path.suffix.lower() in suffixes:
                raise ValueError(f"{path} is in no class folder; {root} must hold one folder of images for each class")
        elif not _leads_back(path):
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


def labelled(data: Any, class_names: Sequence[str] | None = None) -> list[Sample]:
    """Class folders, or `(image, label)` pairs. Integer labels index `class_names`, or else the data's `classes`."""
    if isinstance(data, str | Path):
        return class_folders(Path(data))
    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        data = list(data)
    if len(data) == 0:
        raise ValueError("data holds no images")
    if isinstance(class_names, str):
        raise TypeError(f"class_names: expected a list of names, got the text {class_names!r}")
    meanings: dict[tuple[int, str], object] = {}
    for number, name in enumerate(() if class_names is None else class_names):
        if meanings.setdefault((id(class_names), normal(str(name))), number) != number:
            raise ValueError(f"class_names: {name!r} is there twice, which would merge two classes")
    return [_sample(data, index, class_names, meanings) for index in range(len(data))]


def _own_names(data: Any, index: int) -> Sequence[str] | None:
    """The `classes` of the data set that an item really comes from."""
    while not hasattr(data, "classes"):
        if isinstance(data, Subset):
            data, index = data.dataset, int(data.indices[index])
        elif isinstance(data, ConcatDataset):
            index %= len(data)
            part = bisect.bisect_right(data.cumulative_sizes, index)
            data, index = data.datasets[part], index - (data.cumulative_sizes[part - 1] if part else 0)
        else:
            return None
    return data.classes


def _sample(data: Any, index: int, given: Sequence[str] | None, meanings: dict[tuple[int, str], object]) -> Sample:
    """`meanings` holds the label that each name stands for, within each list of names."""
    item = data[index]
    if isinstance(item, Sample):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"data[{index}] is not an (image, label) pair")
    label = name = item[1].tolist() if hasattr(item[1], "tolist") else item[1]
    if not isinstance(label, int | str):
        raise TypeError(f"data[{index}] has the label {label!r}; a label is an integer or a string")
    names = _own_names(data, index) if given is None else given
    if isinstance(label, int) and names is not None:
        if not 0 <= label < len(names):
            raise ValueError(f"data[{index}] has the label {label}, but there are {len(names)} class names")
        name = names[label]
        if (other := meanings.setdefault((id(names), normal(str(name))), label)) != label:
            raise ValueError(f"the labels {other} and {label} are both called {name!r}, which would merge two classes")
    return Sample(partial(_image, data, index), normal(str(name)), f"data[{index}]")


def _image(data: Any, index: int) -> Any:
    return data[index][0]
