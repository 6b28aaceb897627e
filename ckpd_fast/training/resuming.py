"""How a session is named, and how one that was stopped or has finished is known again."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ckpd_fast import files, runtime
from ckpd_fast.config.loading import checked, resumed
from ckpd_fast.config.schema import FIXED_BY_BASE, Config
from ckpd_fast.config.trees import differences, flatten
from ckpd_fast.data.pixels import digest_of
from ckpd_fast.data.splits import in_class_order
from ckpd_fast.events import Reporter
from ckpd_fast.inference.check import Refused
from ckpd_fast.inference.wording import listed
from ckpd_fast.state import State, initial_state, lineage, suited
from ckpd_fast.storage import checkpoint, migrations
from ckpd_fast.storage.checkpoint import Start
from ckpd_fast.training.intake import with_levels
from ckpd_fast.training.request import Request

_LATER = ("seed", "session", "adapt")


def start_of(state: State, request: Request, digest: str, lent: str | None) -> Start:
    """Its name is the same whenever the model before it, its settings and its images are."""
    config, base = state.config, not state.history
    builds_on = config.base_seed if base else lineage(state.history)[-1]
    # Without the defaults, so that a new setting renames no session.
    recipe = config.model_dump(include={*(FIXED_BY_BASE if base else _LATER)}, exclude_defaults=True)
    return Start(
        identity=_hash([digest, builds_on, recipe, lent]),
        config=config.model_dump(exclude={"runtime": {"device"}}),
        given=sorted(config.origin.given),
        base=base,
        parent=request.replaces if base else str(builds_on),
        digest=digest,
        lent=lent,
        layout=_hash([name for name, _ in state.classifier.backbone.named_parameters()]),
    )


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def with_stopped_recipe(state: State, request: Request, reporter: Reporter) -> State:
    """The state under the settings that the request's checkpoint began with, if it resumes one."""
    if not (request.resume and (path := request.checkpoint)):
        return state
    header = runtime.on_leader(lambda: files.header_of(path, checkpoint.KIND))
    if not header or header["identity"] in lineage(state.history):
        return state
    if "config" not in header:
        header = runtime.on_leader(lambda: _migrate(path, state, request))
    if header["base"] == bool(state.history):
        return state  # `Checkpoint.check` refuses it
    config, conflicts = resumed(state.config, migrations.config(header["config"]), header["given"])
    if conflicts := [key for key in conflicts if key.partition(".")[0] in _groups(header["base"])]:
        raise checkpoint.refusal(path, f"it began with other settings for {listed(conflicts)}")
    if not (changes := differences(state.config.model_dump(), config.model_dump())):
        return state
    if state.history and any(key.partition(".")[0] in FIXED_BY_BASE for key in changes):
        return state  # it is another model's, and refused as well
    reporter.note(f"The session goes on with the values that it began with for {listed(changes)}.")
    return replace(state, config=config) if state.history else initial_state(config)


def _groups(base: bool) -> tuple[str, ...]:
    return ("name", "seed", *FIXED_BY_BASE) if base else _LATER


def _migrate(path: Path, state: State, request: Request) -> dict[str, Any]:
    """An earlier release's checkpoint has only a hash of its start. Find the start, and write it into the file."""
    header, tensors = files.read(path, checkpoint.KIND, lambda *content: content)
    ordered = in_class_order(request.samples)
    for recipe, begun in _earlier_recipes(state):
        begun = with_levels(suited(begun, request.samples), ordered)
        prepare = begun.classifier.backbone.preprocess
        lent = digest_of(request.rehearse, prepare) if request.rehearse else None
        start = start_of(begun, request, digest_of(ordered, prepare), lent)
        if _earlier_name(recipe, start) == header["identity"]:
            header = asdict(start) | {key: header[key] for key in ("step", "layout") if key in header}
            files.write(path, checkpoint.KIND, header, migrations.checkpoint_tensors(recipe, start.base, tensors))
            return header
    raise checkpoint.refusal(path, "an earlier release began it with other images, other settings or another model")


def _earlier_recipes(state: State) -> Iterator[tuple[dict[str, Any], State]]:
    config, today = state.config, state.config.model_dump()
    given = {key: value for key, value in flatten(today).items() if key in config.origin.given}
    if state.history:
        for recipe in migrations.later_recipes(today, state.released_config, given):
            later = {group: migrations.config(recipe)[group] for group in _LATER}
            yield recipe, replace(state, config=checked(today | later, config.name, config.origin))
        return
    for recipe in migrations.base_recipes(today, Config().model_dump(), config.origin.preset, given):
        yield recipe, initial_state(checked(migrations.config(recipe), config.name, config.origin))


def _earlier_name(recipe: dict[str, Any], start: Start) -> str:
    parent = None if start.base else start.parent
    return migrations.session_name(recipe, Config().model_dump(), parent, start.digest, start.lent)


def is_finished(state: State, request: Request, digest: str, lent: str | None) -> bool:
    """Whether the session to resume is the model's latest. Refuses one that the model has learned in another way."""
    record = next((record for record in reversed(state.history) if record["digest"] == digest), None)
    if not (request.resume and record):
        return False
    if gone := sorted(request.classes - set(state.classes)):
        raise ValueError(
            f"there is nothing to resume: the model learned these images, and has since renamed or forgotten "
            f"{listed(gone)}. To learn them again, leave out --resume"
        )
    if record is not state.history[-1]:
        return False
    start = start_of(replace(state, history=state.history[:-1]), request, digest, lent)
    # Earlier releases, whose records lack "kept", named their sessions by settings that have been migrated since.
    if not start.base and "kept" in record and record["id"] != start.identity:
        raise ValueError("the model has already learned these images with other settings; there is nothing to resume")
    return True


@contextmanager
def kept_for_caller(path: Path | None, resume: bool) -> Iterator[None]:
    """Around a session whose checkpoint outlives it, since its result is not saved yet.

    The file is marked once the session has ended. Only then may another session replace it.
    """

    def stopped() -> bool:
        header = files.header_of(path, checkpoint.KIND) if path else None
        return bool(header and "config" in header and not header.get("ended"))

    def mark() -> None:
        if path and stopped():
            header, tensors = files.read(path, checkpoint.KIND, lambda *content: content)
            files.write(path, checkpoint.KIND, header | {"ended": True}, tensors)

    if path and not resume and runtime.on_leader(stopped):
        raise FileExistsError(f"{path} holds a stopped session; pass resume=True, or delete the file to give it up")
    try:
        yield
    except (Refused, FloatingPointError):
        runtime.on_leader(mark)
        raise
    runtime.on_leader(mark)
