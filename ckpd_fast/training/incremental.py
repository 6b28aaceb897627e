"""An incremental session, in the order that it runs: judge, calibrate, decompose, inject, train, merge, remember.

The protocol is strict: a session sees its own images and the memory, and nothing else.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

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
from ckpd_fast.training import intake, loop, memory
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

    # Judge: classes that the model already tells apart get no training.
    margin, worst_margin, separated = _judge(classifier, views, sample, schedule)
    shuffled = views.new if schedule.replay is not None else torch.cat([views.new, views.exemplars])
    steps = loop.count_steps(schedule, len(shuffled)) if memory.has_rivals(head) and not separated else 0
    # Where the head learns from the scatter of the session's images, it gets more views of a sample of them.
    count = schedule.augment.fixed_views if schedule.whiten and head.uses_means and not separated else 1
    if separated:
        reporter.note("No training was done: these classes are already as far apart as session.margin asks.")
        # With no augmented views, down-weight the covariance update.
        lesson.whiten /= max(schedule.augment.fixed_views, 1)

    # Calibrate, decompose and inject.
    plan = None
    if steps and schedule.backbone_lr:
        plan = open_backbone(
            backbone, config, before.carried, views, _calibrated(views, config, backbone.grid, old), seed
        )
    groups = parameter_groups(classifier, schedule) if steps else []
    frozen_stages = backbone.frozen_stages()

    # Train and merge.
    if groups:
        views.freeze(frozen_stages)
        lesson.start(views.items(sample, range(2 if count > 1 else 1)))
        batches = _batches(classifier, views, shuffled, schedule, old, seed)
        distill = schedule.distill if frozen_stages < backbone.stages else 0
        anchors = _prepare(views, batches, steps, distill)
        objective = Objective(classifier, views, schedule.losses, anchors=anchors)
        witnesses = _witnesses(views, len(lent or ())) if head.uses_means else sample[:0]
        with _following(lesson, views, witnesses):
            steps = loop.train(objective, groups, batches, steps, schedule, config, seed, reporter, checkpoint)
    trained = adapt.merge(backbone)

    # Remember.
    fitted = lesson.finish(torch.cat([views.new, views.items(sample, range(1, count))]))
    return Outcome(fitted, steps if groups else 0, frozen_stages, plan, trained, margin, worst_margin)


def _judge(
    classifier: Classifier, views: Views, sample: Tensor, schedule: SessionSchedule
) -> tuple[float | None, float | None, bool]:
    """The session's mean margin and its worst, and whether they reach those that are set."""
    head, stored = classifier.head, classifier.memory
    if schedule.margin is None or not head.uses_means:
        return None, None, False
    views.cache(sample)
    features, labels = views.features(sample, "judge"), views.labels(sample).to(stored.owners.device)
    margin, worst = head.margin(features, labels), None
    if schedule.worst_margin is not None:
        # A single exemplar is too little to train a look-alike against, so such a class does not count.
        counted = (views.labels(views.exemplars).bincount() > 1).to(stored.owners.device)[stored.owners]
        worst = head.worst_margin(features, labels, stored.samples[counted], stored.owners[counted])
    close = worst is not None and schedule.worst_margin is not None and worst < schedule.worst_margin
    return margin, worst, margin is not None and margin >= schedule.margin and not close


def _witnesses(views: Views, lent: int) -> Tensor:
    """The exemplars that show how old classes drift: a class's lent images if it has several, or else all of them."""
    labels = views.labels(views.exemplars)
    is_lent = torch.arange(len(labels)) >= len(labels) - lent
    several_lent = labels[is_lent].bincount(minlength=len(labels))[labels] > 1
    return memory.sample(views, views.exemplars[torch.where(several_lent, is_lent, labels.bincount()[labels] > 1)])


def _calibrated(views: Views, config: Config, grid: int, old: int) -> Tensor:
    """An exemplar of each old class. Too few would leave directions that those classes do use looking unused."""
    wanted = math.ceil(_CALIBRATION_TOKENS / (old * grid**2)) if config.adapt.contrast else 1
    images = views.exemplars[memory.first_of_each_class(views.labels(views.exemplars), wanted)]
    return views.items(images, range(max(1, min(math.ceil(wanted * old / len(images)), views.settings.fixed_views))))


@contextmanager
def _following(lesson: memory.Lesson, views: Views, witnesses: Tensor) -> Iterator[None]:
    """Correct the old classes' statistics by how far the block moves these images of theirs."""
    if not len(witnesses):
        yield
        return
    views.cache(witnesses)
    before = views.features(witnesses, "replay")
    yield
    lesson.follow(views.labels(witnesses), views.features(witnesses, "remember") - before)


def _batches(
    classifier: Classifier, views: Views, shuffled: Tensor, schedule: SessionSchedule, old: int, seed: int
) -> Batches:
    is_base = torch.arange(old) < classifier.head.base_classes
    pool = torch.repeat_interleave(torch.where(is_base, schedule.base_weight, schedule.novel_weight))
    rehearsal = None
    if schedule.replay:
        odds = memory.rehearsal_odds(classifier, views.labels(views.new).unique(), old, schedule.nearest)
        owners = views.labels(views.exemplars)
        rehearsal = Rehearsal(schedule.replay, (odds / owners.bincount())[owners])
    return Batches(views, shuffled, schedule.batch, seed, StoredMeans(schedule.means, pool), rehearsal)


def _prepare(views: Views, batches: Batches, steps: int, distill: float) -> Anchors | None:
    """Run the frozen stages once on all that the steps will use, and note the features that distillation holds."""
    if not (distill or (views.settings.fixed_views and views.start)):
        return None
    used = batches.items(steps)
    held = used[views.is_exemplar(used)]
    views.cache(used if views.settings.fixed_views else held)
    return Anchors(held, views.features(held, "replay"), distill) if distill and len(held) else None
