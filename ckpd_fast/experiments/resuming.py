"""What must be unchanged for a stopped run to go on: its settings, its model and its images."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from ckpd_fast.config.loading import resumed
from ckpd_fast.config.schema import FIXED_BY_BASE, Config
from ckpd_fast.config.trees import flatten
from ckpd_fast.data.benchmark import Benchmark
from ckpd_fast.data.pixels import digest_of
from ckpd_fast.data.splits import by_class, in_class_order
from ckpd_fast.experiments.held_out import HeldOut
from ckpd_fast.state import State
from ckpd_fast.storage import migrations
from ckpd_fast.storage.manifest import read_manifest


def stopped_settings(config: Config, results: dict[str, Any], out: Path) -> Config:
    """The settings that the run of these `results` began with, unless `config` contradicts them."""
    config, conflicts = resumed(config, migrations.config(results["config"]), results.get("given", ()))
    if conflicts:
        raise ValueError(f"{out} cannot be resumed with other settings: it differs in {', '.join(conflicts)}")
    return config


def check_model(out: Path, model: Path | None, config: Config, benchmark: Benchmark, scored: int) -> None:
    """Refuse to go on from a model that another command has changed since `scored` sessions were scored."""
    if change := _change_to_model(model, config, benchmark, scored):
        raise ValueError(
            f"{out} cannot be continued: {model or out / 'model'} {change}. "
            "Restore that model, or pass --overwrite alone to start again"
        )


def _change_to_model(model: Path | None, config: Config, benchmark: Benchmark, scored: int) -> str | None:
    if model is None:
        return "is missing" if scored else None
    manifest = read_manifest(model)
    history = manifest["sessions"]
    planned = [list(by_class(session)) for session in benchmark.sessions]
    if any(record.get("edits") for record in history):
        for record, names in zip(history, planned, strict=False):
            found = record["new_classes"]
            if len(found) < len(names):
                return f"was edited by `forget`, and lacks {', '.join(repr(n) for n in names if n not in found)}"
            if renamed := [f"{old!r} is now {new!r}" for old, new in zip(names, found, strict=False) if old != new]:
                return f"was edited by `rename`: {', '.join(renamed)}"
    # A session is saved before it is scored, so the model may be one ahead.
    for index, record in enumerate(history[scored:], scored):
        if index > scored or [record["new_classes"]] != planned[index : index + 1] or record["extended_classes"]:
            taught = ", ".join(map(repr, record["new_classes"] + record["extended_classes"]))
            return f"has a session on {taught} that is not this run's, such as `learn` adds"
    if len(history) < scored:
        return f"was replaced by a model of {len(history)} sessions, where the run had scored {scored}"
    changed = resumed(config, manifest["config"], flatten(config.model_dump()))[1]
    if len(history) == 1:  # A base session may be another run's, whose later settings differ.
        changed = [key for key in changed if key.partition(".")[0] in FIXED_BY_BASE]
    return f"was trained with other settings: {', '.join(changed)}" if changed else None


def check_images(out: Path, results: dict[str, Any], state: State, benchmark: Benchmark, held_out: HeldOut) -> None:
    """A session that is not learned yet may change freely, and its checkpoint knows its own images."""
    prepare = state.classifier.backbone.preprocess
    # The model of a complete run is its owner's, who may have taught it more.
    learned = state.history[: len(results["sessions"])] if results["complete"] else state.history
    changed = [
        f"the training images of session {index}"
        for index, record in enumerate(learned)
        if index >= len(benchmark.sessions)
        or record["digest"] != digest_of(in_class_order(benchmark.sessions[index]), prepare)
    ]
    # Results of the first release have no digest of these, only their counts.
    counts = list(accumulate(map(len, benchmark.held_out)))[: len(results["sessions"])]
    recounted = counts != [record["scored_images"] for record in results["sessions"]]
    if results["sessions"] and (recounted or results.get("scored_digest", held_out.digest) != held_out.digest):
        changed.append("the scoring images")
    if results["sessions"] and results["planned_sessions"] != len(benchmark.sessions):
        changed.append("the number of sessions")
    if changed:
        raise ValueError(
            f"{out} cannot be resumed: {', '.join(changed)} changed. Restore them, or pass --overwrite alone"
        )
    results["scored_digest"] = held_out.digest
