"""Samples from Python data sets of `(image, label)` pairs, under the names that their integer labels stand for."""

import bisect
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ckpd_fast import limits
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.listing import check_not_parts, normal

_Names = dict[int, list[str]]
"""The classes that have each label. More than one is an error, if the label is used."""

_WAY_OUT = "pass class_names, with a name for each label that it yields"


def dataset_samples(data: Any, class_names: Any) -> list[Sample]:
    """`class_names` is a list by label, or a mapping either way round. With None, each data set names its own."""
    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        source, data = data, list(islice(data, limits.IMAGES + 1))
    else:
        source = None
    if len(data) == 0:
        raise ValueError("data holds no images")
    limits.check("data", len(data), limits.IMAGES, "images")
    if isinstance(class_names, str):
        raise TypeError(f"class_names: expected a list of names, got the text {class_names!r}")
    given = None if class_names is None else _by_label(class_names)
    if given and (twice := _repeated(given)):
        raise ValueError(f"class_names: {twice!r} is there twice, which would merge two classes")
    tables: dict[int, _Names | None] = {}
    labels: dict[tuple[int, str], int] = {}

    def name_of(index: int, label: int) -> str:
        owner = _origin(data, index, stop_at_names=True)[0] if source is None else source
        if given is None and id(owner) not in tables:
            tables[id(owner)] = _own_names(owner)
        if (names := tables[id(owner)] if given is None else given) is None:
            return str(label)
        if label not in names:
            raise ValueError(f"data[{index}] has the label {label}, which none of the {len(names)} class names has")
        name, *others = names[label]
        if others:
            raise ValueError(f"the classes {name!r} and {others[0]!r} both have the label {label}; {_WAY_OUT}")
        if (other := labels.setdefault((id(names), name), label)) != label:
            raise ValueError(f"the labels {other} and {label} are both called {name!r}, which would merge two classes")
        return name

    samples = []
    for index in range(len(data)):
        if isinstance(item := _file_item(*_origin(data, index)) or data[index], Sample):
            samples.append(item)
            continue
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise TypeError(f"data[{index}] is not an (image, label) pair")
        image, label = item[0], _plain(item[1])
        if not isinstance(label, int | str):
            raise TypeError(f"data[{index}] has the label {label!r}; a label is an integer or a string")
        name = name_of(index, label) if isinstance(label, int) else normal(label)
        if not name.strip():
            raise ValueError(f"data[{index}] has an empty label, which is how `predict` says that no class fits")
        if isinstance(image, Path):
            samples.append(Sample(image, name, str(image)))
        else:
            samples.append(Sample(partial(_image, data, index), name, f"data[{index}]", _has_eight_bits(image)))
    return samples


def _image(data: Any, index: int) -> Any:
    return data[index][0]


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _has_eight_bits(image: Any) -> bool:
    if isinstance(image, Image.Image):
        return image.format not in ("PNG", "TIFF", "AVIF") and image.mode[0] not in "IF"
    return hasattr(image, "dtype") and str(image.dtype).endswith(("uint8", "float32"))


def _origin(data: Any, index: int, stop_at_names: bool = False) -> tuple[Any, int]:
    """The data set that an item really comes from, and its index there.

    Names are looked for through subclasses too. Items are not, since a subclass may transform them.
    """
    while not (stop_at_names and (hasattr(data, "classes") or hasattr(data, "class_to_idx"))):
        if type(data) is Subset or (stop_at_names and isinstance(data, Subset)):
            data, index = data.dataset, int(data.indices[index])
        elif type(data) is ConcatDataset or (stop_at_names and isinstance(data, ConcatDataset)):
            index %= len(data)
            part = bisect.bisect_right(data.cumulative_sizes, index)
            data, index = data.datasets[part], index - (data.cumulative_sizes[part - 1] if part else 0)
        else:
            break
    return data, index


def _torchvision_folders() -> Any:
    """The module of `ImageFolder`, if the user has imported it."""
    return sys.modules.get("torchvision.datasets.folder")


def _file_item(data: Any, index: int) -> tuple[Path, Any] | None:
    """The path and label of an item that an `ImageFolder` would only load. Its loader clips 16 bits to white."""
    if not (folders := _torchvision_folders()) or type(data).__getitem__ is not folders.DatasetFolder.__getitem__:
        return None
    if data.loader is not folders.default_loader:
        return None
    path, label = data.samples[index]
    if data.transform is not None:
        if Sample(Path(path), "", str(path)).extent():
            raise ValueError(
                f"{path} has over 8 bits, which torchvision's loader would clip before your transform; leave the "
                "transform out, or give the data set a loader of your own"
            )
        return None
    return Path(path), data.target_transform(label) if data.target_transform else label


def _by_label(names: Any) -> _Names:
    if not isinstance(names, Mapping):
        pairs = list(enumerate(names))
    elif all(isinstance(_plain(key), int) for key in names):
        pairs = list(names.items())
    else:
        pairs = [(label, name) for name, label in names.items()]
    table: _Names = {}
    for label, name in pairs:
        table.setdefault(_plain(label), []).append(normal(str(name)))
    return table


def _repeated(table: _Names) -> str | None:
    seen: set[str] = set()
    for names in table.values():
        if names[0] in seen:
            return names[0]
        seen.add(names[0])
    return None


def _own_names(data: Any) -> _Names | None:
    """From `class_to_idx` or `classes`, and through `target_transform`."""
    listed, mapped = (
        None if (names := getattr(data, key, None)) is None else _by_label(names) for key in ("classes", "class_to_idx")
    )
    # Names that the mapping lacks were put there by the user, in place of the folders' names.
    renamed = bool(listed and mapped and not _all_names(listed) <= _all_names(mapped))
    if not (candidates := [table for table in ((listed,) if renamed else (mapped, listed)) if table]):
        return None
    table = _agreeing_with_folders(data, candidates)
    if (transform := getattr(data, "target_transform", None)) is None:
        return table
    if renamed and len(table) != len(mapped or ()):
        return table  # so they are the names of the transformed labels
    moved: _Names = {}
    for label, names in table.items():
        with suppress(LookupError, ValueError):  # a transform need not know the classes that a subset leaves out
            if isinstance(new := _plain(transform(label)), int):
                moved.setdefault(new, []).extend(names)
    if renamed and moved != table:
        raise ValueError(f"the data set's classes may name its labels before or after target_transform; {_WAY_OUT}")
    return moved


def _all_names(table: _Names) -> set[str]:
    return {name for names in table.values() for name in names}


def _agreeing_with_folders(data: Any, candidates: list[_Names]) -> _Names:
    """The first table that gives each class folder its own name. Changing `class_to_idx` relabels no image."""
    if not (folders := _torchvision_folders()) or not isinstance(data, folders.DatasetFolder):
        return candidates[0]
    root, found = Path(data.root), set()
    for path, label in data.samples:
        if Path(path).is_relative_to(root):
            found.add((normal(Path(path).relative_to(root).parts[0]), _plain(label)))
    present = {folder for folder, _ in found}
    if root.is_dir() and len(present) == sum(path.is_dir() for path in root.iterdir()):
        check_not_parts(root)
    for table in candidates:
        agreeing = {folder for folder, label in found if folder in table.get(label, ())}
        if not (wrong := present & _all_names(table) - agreeing):
            return table
    raise ValueError(f"the images in {root / min(wrong)} have labels that the data set gives other names; {_WAY_OUT}")
