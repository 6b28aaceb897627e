"""An incremental session, in the order that it runs: calibrate, decompose, inject, train, judge, merge, remember.

The protocol is strict: a session sees its own images and the memory, and nothing else.
"""

import math

import torch
from torch import Tensor

from ckpd_fast import adapt
from ckpd_fast.config.schema import Config, SessionSchedule
from ckpd_fast.data.pixels import Images
from ckpd_fast.events import Reporter
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.seeds import derive_seed, seeded
from ckpd_fast.state import State
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import evidence, intake, loop, memory
from ckpd_fast.training.adaptation import Outcome, first_stage, open_backbone
from ckpd_fast.training.batches import Batches, Rehearsal, StoredMeans
from ckpd_fast.training.objective import Anchors, Objective
from ckpd_fast.training.step import parameter_groups
from ckpd_fast.training.views import Exemplars, Views

# Tokens that the old classes' covariances should be taken over.
_CALIBRATION_TOKENS = 3072


def run(
    classifier: Classifier,
    images: Images,
    before: State,
    reporter: Reporter,
    checkpoint: Checkpoint | None,
    lent: Images | None,
) -> Outcome:
    """Teach `classifier`, a copy of the one in `before`, more classes or more images of known ones, in place.

    `lent` are images of old classes that serve as exemplars in this session alone.
    """
    config, old, backbone, head = before.config, len(before.classes), classifier.backbone, classifier.head
    exemplars = memory.stored_exemplars(classifier.memory)
    if lent:
        exemplars = Exemplars(torch.cat([exemplars.pixels, lent.pixels]), torch.cat([exemplars.labels, lent.labels]))
    # Lower the learning rate while there are few exemplars.
    rate = config.session.backbone_lr * min(1, len(exemplars.labels) / config.session.full_memory)
    schedule = config.session.model_copy(update={"backbone_lr": rate})
    seed = derive_seed(config.seed, len(before.history))
    views = Views(classifier, images, exemplars, schedule.augment, config.runtime, seed, reporter)
    views.freeze(first_stage(backbone, config.adapt))
    lesson, sample = memory.Lesson(classifier, views, schedule.whiten), memory.sample(views, intake.distinct(images))
    with seeded(seed, "head", device=backbone.device):
        classifier.grow(int((images.labels.unique() >= old).sum()))

    # Judge whether an update is worth trying.
    plain, trial, verdict = None, None, None
    if schedule.margin and head.uses_means:
        views.cache(views.new)
        plain = views.features(views.new, "judge")
        if evidence.is_familiar(before, plain[sample], views.labels(sample), len(images)):
            verdict = evidence.FAMILIAR
        else:
            trial = evidence.Trial(before, views, lesson, plain, sample)
            verdict = trial.obstacle()
    # Where the head learns from the scatter of the session's images, it gets more views of a sample of them.
    count = schedule.augment.fixed_views if schedule.whiten and head.uses_means else 1
    if verdict in (evidence.FAMILIAR, evidence.SEPARATED):
        # With no augmented views, down-weight the covariance update.
        count, lesson.whiten = 1, lesson.whiten / max(schedule.augment.fixed_views, 1)
    rows = len(views.new) + (len(views.exemplars) if schedule.replay is None else 0)
    steps = (
        max(schedule.steps, math.ceil(schedule.epochs * rows / schedule.batch))
        if memory.has_rivals(head) and not verdict
        else 0
    )

    # Calibrate, decompose and inject.
    plan, usable = None, sample[~torch.isin(sample, trial.held_out)] if trial else sample
    if steps and schedule.backbone_lr:
        plan = open_backbone(
            backbone, config, before.carried, views, _calibrated(views, config, backbone.grid, old), usable, seed
        )
    groups = parameter_groups(classifier, schedule) if steps else []
    frozen_stages = backbone.frozen_stages()

    # Train, judge the update, and merge.
    if groups:
        views.freeze(frozen_stages)
        lesson.start(
            views.items(usable, range(2 if count > 1 and not trial else 1)), None if plain is None else plain[usable]
        )
        if plain is not None:
            lesson.before = sample, plain[sample]
        update = evidence.Update([parameter for group in groups for parameter in group["params"]])
        batches = _batches(classifier, views, schedule, old, seed, trial)
        anchors = Anchors(schedule.distill) if schedule.distill and frozen_stages < backbone.stages else None
        objective = Objective(classifier, views, schedule.losses, anchors=anchors)
        pause = _prepared(views, batches, steps, anchors, trial, update)
        steps = loop.train(objective, groups, batches, steps, schedule, config, seed, reporter, checkpoint, pause)
        if trial:
            verdict = trial.verdict(update)
            update.keep(verdict.kept)
        if head.uses_means and (not verdict or verdict.kept):
            _follow(lesson, views, _witnesses(views, len(lent or ())), update)
    trained = adapt.merge(backbone)
    if verdict and not verdict.kept:
        plan, trained, frozen_stages = None, None, backbone.stages

    # Remember.
    known = plain if frozen_stages == backbone.stages else None
    fitted = lesson.finish(torch.cat([views.new, views.items(sample, range(1, count))]), known)
    return Outcome(fitted, steps if groups else 0, frozen_stages, plan, trained, verdict)


def _witnesses(views: Views, lent: int) -> Tensor:
    """The exemplars that show how old classes drift: a class's lent images if it has several, or else all of them."""
    labels = views.labels(views.exemplars)
    is_lent = torch.arange(len(labels)) >= len(labels) - lent
    several_lent = labels[is_lent].bincount(minlength=len(labels))[labels] > 1
    return memory.sample(views, views.exemplars[torch.where(several_lent, is_lent, labels.bincount()[labels] > 1)])


def _calibrated(views: Views, config: Config, grid: int, old: int) -> Tensor:
    """An exemplar of each old class. Too few would leave directions that those classes do use looking unused."""
    needs_new = adapt.METHODS.find("adapt.method", config.adapt.method).needs_new
    wanted = math.ceil(_CALIBRATION_TOKENS / (old * grid**2)) if needs_new else 1
    images = views.exemplars[memory.first_of_each_class(views.labels(views.exemplars), wanted)]
    return views.items(images, range(max(1, min(math.ceil(wanted * old / len(images)), views.settings.fixed_views))))


def _follow(lesson: memory.Lesson, views: Views, witnesses: Tensor, update: evidence.Update) -> None:
    """Correct the old classes' statistics by how far the update moves these images of theirs."""
    if len(witnesses):
        views.cache(witnesses)
        with update.scaled(0.0):
            before = views.features(witnesses, "replay")
        lesson.follow(views.labels(witnesses), views.features(witnesses, "remember") - before)


def _batches(
    classifier: Classifier, views: Views, schedule: SessionSchedule, old: int, seed: int, trial: evidence.Trial | None
) -> Batches:
    is_base = torch.arange(old) < classifier.head.base_classes
    pool = torch.repeat_interleave(torch.where(is_base, schedule.base_weight, schedule.novel_weight))
    odds = memory.rehearsal_odds(classifier, views.labels(views.new).unique(), old, schedule.nearest)
    held_out = torch.cat([trial.held_out, trial.spare_exemplars(odds)]) if trial else views.new[:0]
    shuffled, rehearsal = views.new if schedule.replay is not None else torch.cat([views.new, views.exemplars]), None
    if schedule.replay:
        owners, usable = views.labels(views.exemplars), ~torch.isin(views.exemplars, held_out)
        each = odds / owners[usable].bincount(minlength=old).clamp(min=1)
        rehearsal = Rehearsal(schedule.replay, each[owners] * usable)
    shuffled = shuffled[~torch.isin(shuffled, held_out)]
    return Batches(views, shuffled, schedule.batch, seed, StoredMeans(schedule.means, pool), rehearsal)


def _prepared(
    views: Views,
    batches: Batches,
    steps: int,
    anchors: Anchors | None,
    trial: evidence.Trial | None,
    update: evidence.Update,
) -> loop.Pause:
    """Prepare the steps up to the trial's first look. The pause there prepares the others, if training goes on."""

    def prepare(steps: int) -> None:
        """Run the frozen stages once on the items in use, and note the features that distillation holds."""
        used = batches.items(steps)
        held = used[views.is_exemplar(used)] if anchors else used[:0]
        views.cache(used if views.settings.fixed_views else held)
        if anchors and len(missing := anchors.lacking(held)):
            anchors.add(missing, views.features(missing, "replay"))

    def goes_on(resumed: bool) -> bool:
        if trial and not resumed and not trial.goes_on():
            return False
        with update.scaled(0.0):
            prepare(steps)
        return True

    prepare(first := math.ceil(evidence.FIRST_STEPS * steps) if trial else steps)
    return loop.Pause(first, goes_on)
