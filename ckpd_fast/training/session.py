"""What every session does around its recipe: check and read the images, work on a copy, and write the record."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch

from ckpd_fast import adapt, budget, runtime
from ckpd_fast.data.pixels import Images, decode_all
from ckpd_fast.data.splits import in_class_order
from ckpd_fast.events import Reporter
from ckpd_fast.inference import review, unseen
from ckpd_fast.inference.check import MAX_DROP, Check
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.seeds import derive_seed
from ckpd_fast.state import State, chooses, suited
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import admission, base, evidence, incremental, intake, memory, resuming
from ckpd_fast.training.adaptation import Outcome, first_stage, layer_name
from ckpd_fast.training.request import Request


def run_session(state: State, request: Request) -> State:
    """The state after one more session. `state` itself is never changed, so a failure loses nothing."""
    reporter = Reporter(request.callback, len(state.history), state.device)

    # Admit the request.
    admission.check_request(state, request)
    if not request.resume:
        admission.check_classes(state, request)
    state = suited(resuming.with_stopped_recipe(state, request, reporter), request.samples)
    admission.check_recipe(state)
    guard(state.device, state.classifier.head.ops)
    if chooses(state):
        reporter.note(_choice(state))

    # Read the images.
    ordered = in_class_order(request.samples)
    state = intake.with_levels(state, ordered)
    classes = [*state.classes, *sorted(request.classes - set(state.classes))]
    prepare, room = state.classifier.backbone.preprocess, state.config.runtime.cache_mb << 20
    with runtime.failing_together(runtime.world_size() > 1):
        images = decode_all(ordered, classes, prepare, room, reporter)
        lent = decode_all(request.rehearse, classes, prepare, room, reporter) if request.rehearse else None
    digests = images.digest, lent.digest if lent else None
    if resuming.is_finished(state, request, *digests):
        return state
    start = resuming.start_of(state, request, *digests)
    checkpoint = Checkpoint(request.checkpoint, start, request.resume) if request.checkpoint else None
    if checkpoint:
        checkpoint.check()

    # Admit the images.
    admission.check_classes(state, request)
    if not len(images := intake.without_repeats(state, images, ordered)):
        return state
    if not request.trust_labels:
        admission.check_labels(state, classes, images, lent)
    check = None
    if request.check is not None:
        max_drop = MAX_DROP if request.max_drop is None else request.max_drop
        trained_on = [images, lent] if lent else [images]
        check = Check(state, request.check, classes, trained_on, max_drop, request.callback)

    # Learn.
    old, taught = len(state.classes), images.labels.unique().tolist()
    record = {"id": start.identity, "images": len(images), "digest": images.digest, "rehearsed": len(request.rehearse)}
    record |= {"new_classes": classes[old:], "extended_classes": sorted(classes[n] for n in taught if n < old)}
    learned = _learn(state, images, lent, record, reporter, checkpoint, request.exemplars)
    if check:
        learned.history[-1]["check"] = check.passed_by(learned)
    reporter.emit("session", **copy.deepcopy(learned.history[-1]))
    return learned


def _choice(state: State) -> str:
    backbone = state.classifier.backbone
    rate = float(f"{1 / budget.shape_of(backbone).forward():.2g}")
    return (
        f"The backbone is {backbone.spec.name} at {backbone.image_size} pixels a side. It predicts about {rate:,.0f} "
        "images a second on two CPU cores. The setting base.minutes trades accuracy for time."
    )


def _learn(
    state: State,
    images: Images,
    lent: Images | None,
    record: dict[str, Any],
    reporter: Reporter,
    checkpoint: Checkpoint | None,
    exemplars: int | None,
) -> State:
    """Run the recipe on a copy of the model, remember the images, and complete the session's `record`."""
    config, classifier = state.config, copy.deepcopy(state.classifier)
    if "int8" in (config.runtime.precision, config.runtime.eval_precision):
        classifier.backbone.prepare_int8(images.pixels)
    with torch.enable_grad():
        if state.history:
            outcome = incremental.run(classifier, images, state, reporter, checkpoint, lent)
        else:
            held_out = unseen.hold_out(
                images.labels, config.base.hold_out, classifier.head.uses_means, config.base_seed
            )
            outcome = base.run(classifier, images, config, reporter, checkpoint, held_out)
    seed = derive_seed(config.seed if state.history else config.base_seed, len(state.history))
    most, megabytes = exemplars or config.session.exemplars, config.session.exemplars_mb
    memory.keep_exemplars(classifier.memory, images, len(state.classes), most, megabytes, seed)
    intake.keep_fingerprints(classifier.memory, images)

    record = record | {"familiar": not state.history or outcome.verdict == evidence.FAMILIAR}
    record = record | {"confusable": [], "image_size": classifier.backbone.image_size}
    carries = adapt.METHODS.find("adapt.method", config.adapt.method).once
    learned = replace(
        state,
        classifier=classifier.requires_grad_(False).eval(),
        history=[*state.history, record | _describe(outcome, classifier.backbone.stages)],
        carried=(outcome.trained or state.carried) if carries else None,
    )
    if outcome.verdict and first_stage(classifier.backbone, config.adapt) < classifier.backbone.stages:
        reporter.note(outcome.verdict.reason)
    with reporter.stage("confidence"):
        learned = review.reviewed(state, learned, _unseen(learned, images, outcome))
    learned.history[-1]["stages"] = dict(reporter.seconds)
    return learned


def _unseen(learned: State, images: Images, outcome: Outcome) -> unseen.Unseen | None:
    """The scores that the session's images would get if they were new."""
    held_out = images.labels[:0] if outcome.held_out is None else outcome.held_out
    if not (fitted := outcome.fitted):
        return unseen.scored_whole(learned, images, held_out)
    before = fitted.before if outcome.frozen_stages < learned.classifier.backbone.stages else None
    counts = learned.classifier.memory.counts.cpu()
    return unseen.cross_validated(fitted.images, fitted.features, fitted.labels, fitted.refit, before, held_out, counts)


def _describe(outcome: Outcome, stages: int) -> dict[str, Any]:
    plan = outcome.plan or adapt.Plan({}, [], {})
    return {
        "kept": outcome.verdict.kept if outcome.verdict else float(outcome.frozen_stages < stages),
        "steps": outcome.steps,
        "changed_backbone": outcome.frozen_stages < stages,
        "frozen_stages": outcome.frozen_stages,
        "layers": [layer_name(name) for name in plan.selected],
        "ranks": [len(plan.factors[name][1]) for name in plan.selected],
        "scores": {layer_name(name): score if math.isfinite(score) else None for name, score in plan.scores.items()},
    }
