"""Runs gathered into groups that differ only in their seed, and the metrics of one run."""

import hashlib
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import flatten

Run = Mapping[str, Any]
"""The content of a `results.json`."""

_INCIDENTAL = ("seed", "base.seed", "data.root", "data.splits", "data.then", "runtime.")
# A setting that a run lacks did not exist yet, and its default is what that run did.
_DEFAULTS = flatten(Config().model_dump())


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]


def group_runs(runs: Mapping[str, Run]) -> list[Group]:
    """Each group is labelled with its preset, and the settings that tell it from other groups of that preset."""
    members: dict[str, list[Run]] = defaultdict(list)
    for name, run in runs.items():
        if not run["sessions"]:
            raise ValueError(f"{name} has no finished session yet")
        settings = {
            key: value for key, value in (_DEFAULTS | flatten(run["config"])).items() if not key.startswith(_INCIDENTAL)
        }
        # Runs on other data, or that were stopped early, must not be averaged in.
        settings["classes"] = "/".join(str(session["classes"]) for session in run["sessions"])
        settings["images"] = sum(session["images"] + session["scored_images"] for session in run["sessions"])
        settings["data"] = _data(run)
        # The same run, named twice, is no second seed.
        if run not in (group := members[json.dumps(settings, sort_keys=True)]):
            group.append(run)
    every = [json.loads(key) for key in members]
    return [Group(_label(own, every), group) for own, group in zip(every, members.values(), strict=True)]


def _data(run: Run) -> str:
    """A short name for a run's images, leaving out the shots that its seed drew."""
    data, sessions = run["config"]["data"], run["sessions"]
    drawn = not (data["splits"] or data.get("then"))
    parts = [run.get("scored_digest", data["root"]), [s["new_classes"] for s in sessions]]
    parts += [s.get("digest", data["splits"]) for s in sessions[: 1 if drawn else None]]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:6]


def _label(own: dict[str, Any], every: list[dict[str, Any]]) -> str:
    varying = [
        key for key in own if any(other["name"] == own["name"] and other.get(key) != own[key] for other in every)
    ]
    telling = [key for key in varying if key not in ("classes", "images", "data")]
    if sum(all(other.get(key) == own[key] for key in ("name", *telling)) for other in every) > 1:
        telling = varying
    return " ".join([own["name"], *(f"{key}={own[key]}" for key in telling)])


def harmonic(session: Mapping[str, Any]) -> float | None:
    """Of the base and the novel accuracy; None in the base session."""
    pair = [session["base_accuracy"], session["novel_accuracy"]]
    return None if None in pair else statistics.harmonic_mean(pair)


def kept(run: Run, taught: int, after: int = -1) -> float | None:
    """The mean accuracy of the classes of session `taught`, after session `after`; None before they were learned."""
    sessions = run["sessions"]
    if taught >= len(sessions) or 0 <= after < taught:
        return None
    return statistics.fmean(sessions[after]["per_class"][name] for name in sessions[taught]["new_classes"])


def forgetting(run: Run) -> float | None:
    """The mean, over classes learned before the last session, of their best earlier accuracy less their last."""
    *earlier, last = (session["per_class"] for session in run["sessions"])
    if not earlier:
        return None
    return statistics.fmean(max(past.get(name, 0) for past in earlier) - last[name] for name in earlier[-1])
