"""Changes to a model's classes that need no images. Each gives a new state, and leaves the old one as it is."""

import copy
import difflib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ckpd_fast.data.folders import normal
from ckpd_fast.files import check_name
from ckpd_fast.inference import confidence, review
from ckpd_fast.state import State, class_places, with_edit


def forget(state: State, names: Sequence[str]) -> State:
    gone = {_known(state, name) for name in names}
    if not gone:
        raise ValueError("names: there is no class to forget")
    if not (kept := [number for number, name in enumerate(state.classes) if name not in gone]):
        raise ValueError("that would forget every class; delete the model instead")
    history = _rewritten(state, lambda name: None if name in gone else name)
    for record, earlier in zip(history, state.history, strict=True):
        if places := [place for name, place in class_places(earlier).items() if name in gone]:
            record["forgotten"] = sorted([*record.get("forgotten", ()), *places])
    smaller = _with_own_head(replace(state, history=with_edit(history, "forget")))
    smaller.classifier.keep(torch.tensor(kept, device=state.device))
    # Refitting moves the other classes' scores a little, and their thresholds have to follow.
    refitted = _with_own_head(smaller)
    refitted.classifier.head.refit(refitted.classifier.memory.statistics())
    return confidence.with_fits(refitted, review.carried_over(smaller, refitted))


def _with_own_head(state: State) -> State:
    """The backbone is shared, since no state ever changes its own."""
    backbone = state.classifier.backbone
    return replace(state, classifier=copy.deepcopy(state.classifier, {id(backbone): backbone}))


def rename(state: State, old: str, new: str) -> State:
    old, new = _known(state, old), normal(str(new))
    check_name(new)
    if not new.strip():
        raise ValueError("the new name is empty")
    if new in state.classes:
        raise ValueError(f"the model already has a class {new!r}")
    return replace(state, history=with_edit(_rewritten(state, lambda name: new if name == old else name), "rename"))


def _known(state: State, name: str) -> str:
    if (name := normal(str(name))) not in state.classes:
        close = difflib.get_close_matches(name, state.classes, 1)
        raise ValueError(f"the model has no class {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    return name


def _rewritten(state: State, change: Callable[[str], str | None]) -> list[dict[str, Any]]:
    history = copy.deepcopy(state.history)
    for record in history:
        for key in ("new_classes", "extended_classes"):
            record[key] = [name for name in map(change, record[key]) if name is not None]
        pairs = (pair | {key: change(pair[key]) for key in ("class", "with")} for pair in record["confusable"])
        record["confusable"] = [pair for pair in pairs if None not in pair.values()]
        if offsets := record.get("confidence", {}).get("offsets"):
            record["confidence"]["offsets"] = {new: offsets[old] for old in offsets if (new := change(old)) is not None}
    return history
