"""From what earlier releases stored to today's formats. The rest of the package knows only today's.

Each function leaves what is already current as it is. `tests/stored/` holds files of every release.

| Release | Model folder | Checkpoint |
|---|---|---|
| 0.1 | Format 1. One exemplar a class; no fingerprints, sample features or brightness scale | A hash of its recipe |
| 0.2 | Format 1. The training images lie in the weights file, and there is no earlier version | The same |
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from ckpd_fast import limits
from ckpd_fast.config.trees import flatten, merge, nest

if TYPE_CHECKING:
    from torch import Tensor

    from ckpd_fast.models.classifier import Classifier

Tree = dict[str, Any]

# Settings that no longer exist, with their defaults. They shaped training alone, so no stored score depends on them.
_RETIRED: Tree = {"etf.balance": False, "base.focus": 1.0, "base.focus_after": 0.0}
_RETIRED |= {"session.worst_margin": None, "adapt.contrast": False}
_SCHEDULE = "epochs steps batch optimizer lr backbone_lr momentum weight_decay warmup clip"
_SETTINGS_OF_0_1 = {
    "": "seed head",
    "backbone.": "name image_size crop pretrained",
    "etf.": "block hidden width states delta_rank vertices dr_weight balance settled_lr_scale suppress_base "
    "excite_novel separate",
    "prototype.": "shrinkage debias temperature",
    "base.": f"{_SCHEDULE} blocks seed",
    "session.": f"{_SCHEDULE} means base_weight novel_weight",
    **dict.fromkeys(("base.augment.", "session.augment."), "views crop flip jitter cutout mixup"),
    "adapt.": "method rank top_k select layers adaptive_rank dropout scaling damping",
}


def config(stored: Tree) -> Tree:
    """The settings in a model, a run's results or a checkpoint. One that they lack has its default."""
    flat = {key: value for key, value in flatten(stored).items() if key not in _RETIRED}
    if isinstance(flat.get("session.margin"), int | float):
        # A threshold decided which sessions train, and a lower rate protected a small memory. Evidence does both now.
        flat |= {"session.margin": "auto", "session.full_memory": 1}
    if "contrast" in stored.get("adapt", {}):
        # The two settings turned the paper's split into the contrast method, and other methods ignored them.
        if flat["adapt.method"] not in ("ckpd", "kpd", "contrast"):
            flat["adapt.fixed_a"] = None
        else:
            flat["adapt.method"] = "contrast" if stored["adapt"]["contrast"] else flat["adapt.method"]
            usual = flat["adapt.fixed_a"] == (flat["adapt.method"] == "contrast")
            flat["adapt.fixed_a"] = None if usual else flat["adapt.fixed_a"]
    # A huge number could stand for "until `max_epochs` or `stop_loss` ends it".
    for name, limit in (("steps", limits.STEPS), ("epochs", limits.EPOCHS)):
        flat |= {
            key: limit
            for key in (f"base.{name}", f"session.{name}")
            if flat.get(key, 0) != "auto" and flat.get(key, 0) > limit
        }
    return nest(flat)


def manifest(stored: Tree) -> Tree:
    """It keeps its `format_version`, which says where the training images lie."""
    if stored["format_version"] != 1:
        return stored
    # A model keeps the preprocessing that it was taught with.
    backbone = {"levels": None, "grey_backdrop": False} | stored["backbone"]
    added = {"extended_classes": [], "confusable": [], "frozen_stages": 0}
    # A base session's images are familiar, and a later one's if it did not have to train.
    sessions = [
        added | {"familiar": not (index and record["steps"])} | record
        for index, record in enumerate(stored["sessions"])
    ]
    changes = {"backbone": backbone, "sessions": sessions, "config": config(stored["config"])}
    return stored | changes | {"images": None, "previous": None, "released_config": stored["config"]}


def image_counts(version: Tree, weights: Path) -> tuple[list[int], int]:
    """How many images each class was learned from, and how many the model stores."""
    if version["format_version"] != 1:
        return version["counts"], version["stored_images"]
    with safe_open(weights, "numpy") as file:
        stored = {"classifier/memory.images", "classifier/memory.extra_images"}.intersection(file.keys())
        counts = file.get_tensor("classifier/memory.counts").tolist()
        return counts, sum(file.get_slice(name).get_shape()[0] for name in stored)


def weights(version: Tree, stored: Mapping[str, Tensor], blank: Classifier) -> dict[str, Tensor]:
    """A classifier's tensors. What a release did not store yet is as in a `blank` one: empty, or zero for unknown."""
    if version["format_version"] != 1:
        return dict(stored)
    later = {name for name, _ in blank.memory.named_buffers("memory")} - {"memory.images", "memory.means"}
    later |= {"head.damping", "head.features", "head.owners"}
    return {name: tensor for name, tensor in blank.named_buffers() if name in later} | dict(stored)


def mend(classifier: Classifier, stored: Mapping[str, Tensor]) -> None:
    """Version 0.1 centred a model of one base class on that class, which could then never win."""
    if "memory.samples" not in stored and classifier.head.base_classes == 1 and classifier.head.uses_means:
        classifier.head.fit(classifier.memory.statistics())


def base_recipes(today: Tree, defaults: Tree, preset: str | None, given: Tree) -> Iterator[Tree]:
    """What a base session's settings were in each earlier release, if they are `today` now.

    They come from a `preset`, if any, and from the dotted keys `given` by the user.
    """
    groups = ("head", "backbone", "etf", "prototype", "rival", "base")
    start = merge(today | {group: defaults[group] for group in groups}, nest(_RETIRED | {"backbone.crop": None}))
    for settings in [entry["settings"] for entry in _released_presets() if preset in entry["presets"]] or [{}]:
        yield merge(start, nest(settings | given))


def later_recipes(today: Tree, released: Tree | None, given: Tree) -> Iterator[Tree]:
    """What a later session's settings were: those that its model was `released` with, or those of `--recipe`."""
    yield merge(released or today, nest(given))
    for entry in _released_presets():
        if any(key.startswith("session.") for key in entry["settings"]):
            yield merge(today, nest(entry["settings"] | given))


def _released_presets() -> list[Tree]:
    return json.loads(Path(__file__).with_name("released_presets.json").read_bytes())


def session_name(recipe: Tree, defaults: Tree, parent: str | None, digest: str, lent: str | None) -> str:
    """The name that an earlier release gave a session on the images `digest`, after the one called `parent`."""
    if parent:
        start, groups = parent, "seed session adapt"
    else:
        start = recipe["seed"] if recipe["base"]["seed"] is None else recipe["base"]["seed"]
        groups = "head backbone etf prototype rival base"
    usual = flatten(defaults) | _RETIRED | {"adapt.fixed_a": False}
    named = {
        key: value
        for key, value in flatten({group: recipe[group] for group in groups.split()}).items()
        if key not in usual or value != usual[key] or _was_in_0_1(key)
    }
    content = [digest, start, nest(named), *([lent] if lent else [])]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _was_in_0_1(key: str) -> bool:
    group, dot, name = key.rpartition(".")
    return name in _SETTINGS_OF_0_1.get(group + dot, "").split()


def checkpoint_tensors(recipe: Tree, base: bool, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under `base.focus`, the first two extras were features that are now computed after training."""
    focused = base and recipe["base"]["focus"] < 1 and not recipe["base"]["augment"]["mixup"]
    kept = {key: tensor for key, tensor in stored.items() if not (focused and key.startswith("extra/"))}
    return kept | ({"extra/0": stored["extra/2"]} if focused and "extra/2" in stored else {})
