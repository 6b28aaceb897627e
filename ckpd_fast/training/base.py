"""The base session, in the order that it runs: calibrate, decompose, inject, train, merge, remember."""

import math

import torch
from torch import Tensor

from ckpd_fast import adapt
from ckpd_fast.config.schema import BaseSchedule, Config
from ckpd_fast.data.pixels import Images
from ckpd_fast.events import Reporter
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.seeds import derive_seed, seeded
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import loop, memory
from ckpd_fast.training.adaptation import Outcome, open_for_base
from ckpd_fast.training.batches import Batches, Thinning
from ckpd_fast.training.objective import Objective
from ckpd_fast.training.step import parameter_groups
from ckpd_fast.training.views import Views

_CALIBRATION_TOKENS = 3072
_FOR_CONFIDENCE = 192


def run(
    classifier: Classifier,
    images: Images,
    config: Config,
    reporter: Reporter,
    checkpoint: Checkpoint | None,
    held_out: Tensor,
) -> Outcome:
    """Teach a classifier its first classes, in place. The images `held_out` are remembered, but not trained on."""
    schedule, backbone, head = config.base, classifier.backbone, classifier.head
    seed = derive_seed(config.base_seed, 0)
    views = Views(classifier, images, None, schedule.augment, config.runtime, seed, reporter)
    lesson = memory.Lesson(classifier, views)
    with seeded(seed, "head", device=backbone.device):
        classifier.grow(len(images.labels.unique()))

    trained = views.new[~torch.isin(views.new, held_out)]
    schedule = _widened(schedule, len(trained))
    steps = _count_steps(schedule, len(trained)) if memory.has_rivals(head) else 0

    # Calibrate, decompose and inject.
    plan = None
    if steps and schedule.backbone_lr and schedule.blocks:
        spread = torch.linspace(0, len(trained) - 1, min(len(trained), _CALIBRATION_TOKENS // backbone.grid**2 + 1))
        plan = open_for_base(backbone, config, views, trained[spread.long()], seed)
    groups = parameter_groups(classifier, schedule) if steps else []
    frozen_stages = backbone.frozen_stages()

    # Train and merge.
    if groups:
        thinning = _thinning(schedule, classifier)
        # Frozen blocks either see all patches once, for the cache, or the kept ones at each step.
        uses = steps * schedule.batch / (len(trained) * schedule.augment.fixed_views or 1)
        thins_first = thinning and (not schedule.augment.fixed_views or uses * thinning.kept < thinning.patches)
        views.freeze(min(frozen_stages, 1) if thins_first else frozen_stages)
        # With no held-out images, confidence is estimated from those whose features are known before training.
        wanted = math.ceil(_FOR_CONFIDENCE / head.classes) if schedule.hold_out and not len(held_out) else 0
        lesson.start(memory.sample(views, trained, max(schedule.start_images, wanted)))
        batches = Batches(views, trained, schedule.batch, seed, thinning=thinning)
        if schedule.augment.fixed_views and views.start > 1:
            views.cache(batches.items(steps))
        objective = Objective(classifier, views, schedule.losses)
        steps = loop.train(objective, groups, batches, steps, schedule, config, seed, reporter, checkpoint)
    adapt.merge(backbone)

    # Remember.
    fitted = lesson.finish(_remembered(views, schedule.remember, held_out, seed))
    return Outcome(fitted, steps if groups else 0, frozen_stages, plan, held_out=held_out)


def _widened(schedule: BaseSchedule, images: int) -> BaseSchedule:
    """Images enough for more than `steps` steps go into larger batches first, which cost less for each image.

    Adam's rates grow with the square root of the batch, and SGD's in proportion to it.
    """
    fitting = int(schedule.epochs * images) // max(schedule.steps, 1) // 2 * 2
    if (batch := min(schedule.max_batch or 0, fitting)) <= schedule.batch:
        return schedule
    gain = (batch / schedule.batch) ** (0.5 if schedule.optimizer == "adamw" else 1)
    rates = {"lr": gain * schedule.lr, "backbone_lr": gain * schedule.backbone_lr}
    return schedule.model_copy(update={"batch": batch, **rates})


def _count_steps(schedule: BaseSchedule, images: int) -> int:
    steps = loop.count_steps(schedule, images)
    return min(steps, math.ceil(schedule.max_epochs * images / schedule.batch)) if schedule.max_epochs else steps


def _thinning(schedule: BaseSchedule, classifier: Classifier) -> Thinning | None:
    """Only where patches are a set, for the backbone and for the head."""
    backbone, patches = classifier.backbone, classifier.backbone.grid**2
    if not (schedule.drop_patches and schedule.blocks and classifier.head.uses_means) or not backbone.drops_patches:
        return None
    kept = min(round((1 - schedule.drop_patches) * patches), schedule.max_patches or patches)
    return Thinning(patches, max(1, kept), schedule.drop_until)


def _remembered(views: Views, limit: int | None, held_out: Tensor, seed: int) -> Tensor:
    """The images `held_out`, and others until each class has `limit`."""
    if not limit:
        return views.new
    return memory.spread_over_each_class(views.labels(views.new), limit, seed, torch.isin(views.new, held_out))
