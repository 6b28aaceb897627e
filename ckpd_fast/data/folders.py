"""Samples from class folders, loose files and Python data sets."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ckpd_fast import limits
from ckpd_fast.data.datasets import dataset_samples
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.listing import check_not_parts, entries, image_files, image_suffixes, is_folder, leads_back, normal
from ckpd_fast.files import check_name

_LEVELS_NAMED = 4


def class_folders(root: Path, level: int | None = None, known: Collection[str] = ()) -> list[Sample]:
    """`root/CLASS/**/IMAGE`, or with a `level` of n the folders that lie n deep, or as deep as there are any.

    Without one, folders that could be classes at several levels are refused, unless one level has only `known` classes.
    """
    if level is not None and level < 1:
        raise ValueError(f"level: expected at least 1, got {level}")
    files = _files_of_folders(root)
    places = [tuple(map(normal, file.relative_to(root).parts[:-1])) for file in files]
    level = level or _evident_level(root, Counter(places), known)
    samples = [Sample(file, place[:level][-1], str(file)) for file, place in zip(files, places, strict=True)]
    for name, sample in {sample.label: sample for sample in samples}.items():
        check_name(name)
        if not name.strip():
            raise ValueError(f"the class folder of {sample.name} has a blank name; rename it")
    return samples


def _files_of_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    check_not_parts(root)
    suffixes, folders, count = image_suffixes(), {}, 0
    owners: dict[Path, Path] = {}
    for path in entries(root):
        if not is_folder(path, suffixes):
            if path.suffix.lower() in suffixes:
                raise ValueError(f"{path} is in no class folder; {root} must hold one folder of images for each class")
        elif not leads_back(path):
            if (name := normal(path.name)) in folders:
                raise ValueError(f"{root} has two class folders called {name!r}, with accents stored differently")
            folders[name] = list(islice(image_files(path, owners), limits.IMAGES + 1))
            limits.check(root, count := count + len(folders[name]), limits.IMAGES, "images")
    if not folders:
        raise ValueError(f"{root} holds no class folders")
    if empty := [str(root / name) for name, files in folders.items() if not files]:
        raise ValueError(f"no images in the class folder {', '.join(empty)}")
    return [file for files in folders.values() for file in files]


def _evident_level(root: Path, places: Counter[tuple[str, ...]], known: Collection[str]) -> int:
    """`places` counts the images of each folder. A class may keep some of its images in folders of its own."""
    inside: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for place in places:
        inside[place[0]] += [place] if place[1:] else []
    divided = [
        own for name, own in inside.items() if len(own) > 1 and sum(map(places.__getitem__, own)) > places[name,]
    ]
    names = {level: {place[:level][-1] for place in places} for level in range(1, max(map(len, places)) + 1)}
    fitting = [level for level in names if names[level] <= set(known)]
    if fitting or all(own[0][0] in known for own in divided):
        return min(fitting, default=1)
    counts = ", ".join(f"level {level} has {len(found):,}" for level, found in list(names.items())[:_LEVELS_NAMED])
    raise ValueError(
        f"{root} has folders within folders, such as {Path(*divided[0][0])} and {Path(*divided[0][1])}, so its "
        f"classes are ambiguous: {counts}. Name the level that holds them with --level (level= in Python, and "
        "data.level in a run)"
    )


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
    if hasattr(image, "read"):
        return b"".join(islice(iter(lambda: image.read(1 << 20), b""), 1 + (limits.IMAGE_BYTES >> 20)))
    return bytes(image) if isinstance(image, bytearray | memoryview) else image


def labelled(data: Any, class_names: Any = None, level: int | None = None, known: Collection[str] = ()) -> list[Sample]:
    """Class folders, or `(image, label)` pairs. Integer labels index `class_names`, or else the data's own names."""
    if isinstance(data, str | os.PathLike):
        return class_folders(Path(data), level, known)
    return dataset_samples(data, class_names)
