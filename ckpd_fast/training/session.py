"""What every session does around its recipe: check and read the images, work on a copy, and write the record."""

import copy
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckpd_fast import adapt, runtime
from ckpd_fast.config.schema import FIXED_BY_BASE
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.pixels import Images, decode_all
from ckpd_fast.data.splits import by_class
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.inference import review, unseen
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.seeds import derive_seed
from ckpd_fast.state import State, lineage, suited
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import admission, base, incremental, intake, memory
from ckpd_fast.training.adaptation import Outcome, layer_name


def run_session(
    state: State,
    samples: Sequence[Sample],
    callback: Callback | None,
    checkpoint: Path | None,
    resume: bool,
    extend: bool = False,
    *,
    rehearse: Sequence[Sample] = (),
    exemplars: int | None = None,
) -> State:
    """The state after learning `samples`. `state` itself is never changed, so a failure loses nothing.

    `rehearse` holds images of known classes, which serve as exemplars in this session alone. `exemplars` replaces the
    setting `session.exemplars`, for a benchmark whose protocol fixes it.
    """
    groups = by_class(samples)
    latest = state.history[-1] if resume and state.history else {"new_classes": []}
    repeated = bool(groups) and list(groups) == sorted(latest["new_classes"] + latest.get("extended_classes", []))
    if not repeated:
        admission.check_classes(state, groups, extend)
    state = suited(state, samples)
    admission.check_recipe(state)
    guard(state.device, state.classifier.head.ops)

    known = set(state.classes)
    new = [name for name in groups if name not in known]
    reporter = Reporter(callback, len(state.history), state.device)
    if state.config.backbone.image_size == "auto" and not state.history:
        size = state.classifier.backbone.image_size
        reporter.note(f"Images are scaled to {size} pixels a side, which suits their size (backbone.image_size).")
    ordered = [sample for group in groups.values() for sample in group]
    state = intake.with_levels(state, ordered)
    prepare, budget = state.classifier.backbone.preprocess, state.config.runtime.cache_mb << 20
    with runtime.failing_together(runtime.world_size() > 1):
        images = decode_all(ordered, [*state.classes, *new], prepare, budget, reporter)
        lent = decode_all(rehearse, state.classes, prepare, budget, reporter) if rehearse else None
    if repeated and images.digest == state.history[-1]["digest"]:
        if _identity(replace(state, history=state.history[:-1]), images, lent) != state.history[-1]["id"]:
            raise ValueError(
                "the model has already learned these images with other settings; there is nothing to resume"
            )
        return state
    admission.check_classes(state, groups, extend)
    if not len(images := intake.without_repeats(state, images, ordered)):
        return state
    extended = sorted(state.classes[label] for label in images.labels.unique().tolist() if label < len(known))

    identity = _identity(state, images, lent)
    layout = _hash([name for name, _ in state.classifier.backbone.named_parameters()])
    progress = Checkpoint(checkpoint, identity, resume, layout, base=not known) if checkpoint else None
    if progress:
        progress.check()
    classifier = copy.deepcopy(state.classifier)
    if "int8" in (state.config.runtime.precision, state.config.runtime.eval_precision):
        classifier.backbone.prepare_int8(images.pixels)
    with torch.enable_grad():
        if state.history:
            outcome = incremental.run(classifier, images, state, reporter, progress, lent)
        else:
            share, seed = state.config.base.hold_out, state.config.base_seed
            held_out = unseen.hold_out(images.labels, share, classifier.head.uses_means, seed)
            outcome = base.run(classifier, images, state.config, reporter, progress, held_out)
    settings = state.config.session
    seed = derive_seed(state.config.seed if known else state.config.base_seed, len(state.history))
    most = exemplars or settings.exemplars
    memory.keep_exemplars(classifier.memory, images, len(known), most, settings.exemplars_mb, seed)
    intake.keep_fingerprints(classifier.memory, images)

    record = {"id": identity, "images": len(images), "digest": images.digest}
    record |= {"new_classes": new, "extended_classes": extended, "confusable": [], "rehearsed": len(rehearse)}
    record["image_size"] = classifier.backbone.image_size
    record |= _describe(outcome, classifier.backbone.stages)
    carries = adapt.METHODS.find("adapt.method", state.config.adapt.method).once
    learned = replace(
        state,
        classifier=classifier.requires_grad_(False).eval(),
        history=[*state.history, record],
        carried=(outcome.trained or state.carried) if carries else None,
    )
    with reporter.stage("confidence"):
        learned = review.reviewed(state, learned, _unseen(learned, images, outcome))
    learned.history[-1]["stages"] = dict(reporter.seconds)
    reporter.emit("session", **copy.deepcopy(learned.history[-1]))
    return learned


def _unseen(learned: State, images: Images, outcome: Outcome) -> unseen.Unseen | None:
    """The scores that the session's images would get if they were new."""
    held_out = images.labels[:0] if outcome.held_out is None else outcome.held_out
    if not (fitted := outcome.fitted):
        return unseen.scored_whole(learned, images, held_out)
    before = fitted.before if outcome.frozen_stages < learned.classifier.backbone.stages else None
    counts = learned.classifier.memory.counts.cpu()
    return unseen.cross_validated(fitted.images, fitted.features, fitted.labels, fitted.refit, before, held_out, counts)


def _identity(state: State, images: Images, lent: Images | None) -> str:
    """A name for the session that is the same whenever the model before it, its settings and its images are."""
    config = state.config
    if state.history:
        parts: list[object] = [lineage(state.history)[-1], config.identity({"seed", "session", "adapt"})]
    else:
        parts = [config.base_seed, config.identity(set(FIXED_BY_BASE))]
    return _hash([images.digest, *parts, *([lent.digest] if lent else [])])


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _describe(outcome: Outcome, stages: int) -> dict[str, Any]:
    plan = outcome.plan or adapt.Plan({}, [], {})
    return {
        "margin": outcome.margin,
        "worst_margin": outcome.worst_margin,
        "steps": outcome.steps,
        "changed_backbone": outcome.frozen_stages < stages,
        "frozen_stages": outcome.frozen_stages,
        "layers": [layer_name(name) for name in plan.selected],
        "ranks": [len(plan.factors[name][1]) for name in plan.selected],
        "scores": {layer_name(name): score if math.isfinite(score) else None for name, score in plan.scores.items()},
    }
