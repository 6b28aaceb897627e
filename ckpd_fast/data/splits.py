"""Which training images each session sees: from `session_N.txt` lists, or drawn by seed."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.listing import normal
from ckpd_fast.text import numbered_lines


def by_class(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    """Samples grouped by label, the labels in sorted order."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label].append(sample)
    return dict(sorted(groups.items()))


def in_class_order(samples: Iterable[Sample]) -> list[Sample]:
    """As a session takes them."""
    return sorted(samples, key=lambda sample: sample.label)


def draw(samples: list[Sample], count: int | None, seed: int | str) -> list[Sample]:
    """Up to `count` samples of each class, all of them for None. A class's draw does not depend on the others."""
    if count is None:
        return samples
    groups = by_class(samples).items()
    return [
        s for label, group in groups for s in random.Random(f"{seed} {label}").sample(group, min(count, len(group)))
    ]


def drawn_sessions(
    train: list[Sample],
    base_classes: int,
    way: int,
    shot: int | None,
    seed: int,
    order_seed: int | None,
    pilot_seed: int | None = None,
) -> list[list[Sample]]:
    """All images of the first `base_classes` classes, then `shot` images, or all, of `way` classes at a time."""
    groups = list(by_class(train).values())
    if base_classes > len(groups):
        raise ValueError(f"data.base_classes is {base_classes}, but the data has {len(groups)} classes")
    if order_seed is not None:
        random.Random(order_seed).shuffle(groups)
    elif pilot_seed is not None:
        groups = [groups[number] for number in np.random.RandomState(pilot_seed).permutation(len(groups))]
    starts = range(base_classes, len(groups), way)
    novel = [draw([sample for group in groups[i : i + way] for sample in group], shot, seed) for i in starts]
    return [[sample for group in groups[:base_classes] for sample in group], *novel]


def listed_sessions(train: list[Sample], folder: Path) -> list[list[Sample]]:
    """One session for each list. A line is a row number of the train file, or a path that ends in a file name."""
    index = defaultdict(list)
    for sample in train:
        index[_parts(sample.name)[-1]].append(sample)
    sessions = []
    seen: dict[str, str] = {}
    owner: dict[str, Path] = {}
    for path in session_lists(folder):
        session = []
        for number, line in numbered_lines(path):
            place = f"{path}, line {number}"
            sample = _find(index, line, place)
            if sample.name in seen:
                raise ValueError(f"{place}: {line} is also listed in {seen[sample.name]}")
            if owner.setdefault(sample.label, path) != path:
                raise ValueError(f"{place}: its class {sample.label!r} belongs to {owner[sample.label].name}")
            seen[sample.name] = place
            session.append(sample)
        if not session:
            raise ValueError(f"{path} lists no images")
        sessions.append(session)
    return sessions


def session_lists(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ValueError(f"--splits {folder} is not a folder")
    matches = ((re.fullmatch(r"session_(\d+)\.txt", path.name, re.IGNORECASE), path) for path in folder.iterdir())
    lists = {int(match[1]): path for match, path in matches if match}
    numbers = range(1, max(1, len(lists.keys() - {0})) + 1)
    if missing := [number for number in numbers if number not in lists]:
        raise ValueError(f"{folder} has no session_{missing[0]}.txt")
    if 0 in lists:
        raise ValueError(f"{lists[0]}: lists count from session_1.txt, the base session")
    return [lists[number] for number in numbers]


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]+", normal(name))


def _find(index: dict[str, list[Sample]], line: str, place: str) -> Sample:
    """Match on the file name, then on as many of its folders as it takes to leave one image."""
    parts = _parts(line.strip('"'))
    found = index.get(parts[-1], [])
    if not found:
        hint = " (row numbers need the cifar-100-python layout)" if line.isdigit() and "0" not in index else ""
        raise ValueError(f"{place}: no training image is called {line!r}{hint}")
    for depth in range(2, len(parts) + 1):
        if len(found) > 1:
            found = [sample for sample in found if _parts(sample.name)[-depth:] == parts[-depth:]]
    if len(found) != 1:
        raise ValueError(f"{place}: {line!r} does not single out one of the training images called {parts[-1]}")
    return found[0]
