"""A benchmark's sessions and the images they are scored on."""

import re
from dataclasses import dataclass
from pathlib import Path

from ckpd_fast.config.schema import DataSettings
from ckpd_fast.data import bundled
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.folders import class_folders, entries
from ckpd_fast.data.layouts import read_parts
from ckpd_fast.data.splits import by_class, draw, drawn_sessions, listed_sessions


@dataclass(frozen=True)
class Benchmark:
    sessions: list[list[Sample]]
    held_out: list[list[Sample]]
    """For each session, the images that score its classes."""


def load_benchmark(settings: DataSettings, seed: int) -> Benchmark:
    """`seed` draws the novel shots when there are no lists. The base session and the scoring images never use it."""
    s = settings
    root, splits = (Path(name).expanduser() if name else None for name in (s.root, s.splits))
    built_in = s.name == bundled.NAME and not root
    parts = bundled.photos_then_digits(s.eval) if built_in else read_parts(s.name, root, s.eval, splits, s.level)
    listed = listed_sessions(parts.train, splits) if splits else None
    train, held_out = parts.train, parts.held_out
    if held_out is None:
        held_out = _validation(train, {sample.name for session in (listed or [])[1:] for sample in session})
        reserved = {sample.name for sample in held_out}
        train = [sample for sample in train if sample.name not in reserved]
        listed = listed and [[sample for sample in session if sample.name not in reserved] for session in listed]
    sessions = listed or drawn_sessions(train, s.base_classes, s.way, s.shot, seed, s.order_seed, s.pilot_seed)
    sessions = sessions[: 1 if s.then else s.max_sessions]
    sessions[0] = draw(sessions[0], s.base_images, "base")

    scoring = by_class(draw(held_out, s.eval_images, "eval"))
    owners = dict.fromkeys(by_class(sessions[0]), "the base session")
    for folder in _session_folders(s.then)[: s.max_sessions and s.max_sessions - 1]:
        sessions.append(class_folders(folder / "train", s.level))
        scored = by_class(class_folders(folder / s.eval, s.level))
        for label in by_class(sessions[-1]):
            if label in owners:
                raise ValueError(f"the class {label!r} is in both {owners[label]} and {folder}")
            owners[label] = str(folder)
            scoring.pop(label, None)
        if unknown := [label for label in scored if owners.get(label) != str(folder)]:
            raise ValueError(f"{folder / s.eval} has the class {unknown[0]!r}, which {folder / 'train'} lacks")
        scoring |= scored
    classes = [list(by_class(session)) for session in sessions]
    if missing := [label for labels in classes for label in labels if label not in scoring]:
        raise ValueError(f"no {s.eval} image for the class {', '.join(map(repr, missing))}")
    return Benchmark(sessions, [[sample for label in labels for sample in scoring[label]] for labels in classes])


def _session_folders(names: list[str]) -> list[Path]:
    """Each folder is a session, or holds sessions. Those go in the order of their names, with 2 before 10."""
    folders = []
    for folder in (Path(name).expanduser() for name in names):
        if not folder.is_dir():
            raise ValueError(f"--then {folder} is not a folder")
        found = [folder] if (folder / "train").is_dir() else [path for path in entries(folder) if path.is_dir()]
        if not found or not all((path / "train").is_dir() for path in found):
            raise ValueError(f"--then {folder}: expected train/ and test/ in it, or in each of its folders")
        folders += sorted(found, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
    return folders


def _validation(train: list[Sample], shots: set[str]) -> list[Sample]:
    """A fifth of each class's training images, 20 at most, and never a listed novel shot."""
    groups = by_class(sample for sample in train if sample.name not in shots).values()
    return [sample for group in groups for sample in draw(group, min(20, len(group) // 5), "val")]
