"""Changes to a model's classes that need no images. Each gives a new state, and leaves the old one as it is."""

import copy
import difflib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ckpd_fast.data.folders import normal
from ckpd_fast.files import check_name
from ckpd_fast.state import State


def forget(state: State, names: Sequence[str]) -> State:
    gone = {_known(state, name) for name in names}
    if not gone:
        raise ValueError("names: there is no class to forget")
    if not (kept := [number for number, name in enumerate(state.classes) if name not in gone]):
        raise ValueError("that would forget every class; delete the model instead")
    # The backbone is shared, since no state ever changes its own.
    classifier = copy.deepcopy(state.classifier, {id(state.classifier.backbone): state.classifier.backbone})
    classifier.keep(torch.tensor(kept, device=state.device))
    return replace(state, classifier=classifier, history=_rewritten(state, lambda name: None if name in gone else name))


def rename(state: State, old: str, new: str) -> State:
    old, new = _known(state, old), normal(str(new))
    check_name(new)
    if not new.strip():
        raise ValueError("the new name is empty")
    if new in state.classes:
        raise ValueError(f"the model already has a class {new!r}")
    return replace(state, history=_rewritten(state, lambda name: new if name == old else name))


def _known(state: State, name: str) -> str:
    if (name := normal(str(name))) not in state.classes:
        close = difflib.get_close_matches(name, state.classes, 1)
        raise ValueError(f"the model has no class {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return name


def _rewritten(state: State, change: Callable[[str], str | None]) -> list[dict[str, Any]]:
    history = copy.deepcopy(state.history)
    for record in history:
        for key in {"new_classes", "extended_classes"} & set(record):
            record[key] = [name for name in map(change, record[key]) if name is not None]
        pairs = (pair | {key: change(pair[key]) for key in ("class", "with")} for pair in record.get("confusable", ()))
        record["confusable"] = [pair for pair in pairs if None not in pair.values()]
        if offsets := record.get("confidence", {}).get("offsets"):
            record["confidence"]["offsets"] = {new: offsets[old] for old in offsets if (new := change(old)) is not None}
    history[-1].setdefault("edits", []).append(uuid.uuid4().hex[:16])
    return history
