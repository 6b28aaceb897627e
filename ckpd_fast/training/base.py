"""The base session, in the order that it runs: calibrate, decompose, inject, train, merge, remember."""

import math

import torch
from torch import Tensor

from ckpd_fast import adapt, budget
from ckpd_fast.config.schema import BaseSchedule, Config
from ckpd_fast.data.pixels import Images
from ckpd_fast.events import Reporter
from ckpd_fast.models import Backbone
from ckpd_fast.models.classifier import Classifier
from ckpd_fast.seeds import derive_seed, seeded
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import loop, memory
from ckpd_fast.training.adaptation import Outcome, open_for_base
from ckpd_fast.training.batches import Batches, Thinning
from ckpd_fast.training.last_steps import LastSteps
from ckpd_fast.training.objective import Objective
from ckpd_fast.training.step import parameter_groups
from ckpd_fast.training.views import Views

_CALIBRATION_TOKENS = 3072
# For `steps = "auto"`.
_SHORT, _ENOUGH_STEPS, _MOST_PASSES = 120, 360, 20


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
    trained = torch.arange(len(images))
    trained = trained[~torch.isin(trained, held_out)]
    schedule, steps = _planned(schedule, backbone, images.labels[trained].bincount().tolist())
    views = Views(classifier, images, None, schedule.augment, config.runtime, seed, reporter)
    lesson = memory.Lesson(classifier, views)
    with seeded(seed, "head", device=backbone.device):
        classifier.grow(len(images.labels.unique()))
    steps = steps if memory.has_rivals(head) else 0

    # Calibrate, decompose and inject.
    plan = None
    if steps and schedule.backbone_lr and schedule.blocks:
        spread = torch.linspace(0, len(trained) - 1, min(len(trained), _CALIBRATION_TOKENS // backbone.grid**2 + 1))
        plan = open_for_base(backbone, config, views, trained[spread.long()], seed)
    groups = parameter_groups(classifier, schedule) if steps else []
    frozen_stages = backbone.frozen_stages()

    # Train and merge.
    last = None
    if groups:
        thinning = _thinning(schedule, classifier)
        # Frozen blocks either see all patches once, for the cache, or the kept ones at each step.
        uses = steps * schedule.batch / (len(trained) * schedule.augment.fixed_views or 1)
        thins_first = thinning and (not schedule.augment.fixed_views or uses * thinning.kept < thinning.patches)
        views.freeze(min(frozen_stages, 1) if thins_first else frozen_stages)
        # With no held-out images, confidence is estimated from those whose features are known before training.
        wanted = math.ceil(budget.FOR_CONFIDENCE / head.classes) if schedule.hold_out and not len(held_out) else 0
        lesson.start(memory.sample(views, trained, max(schedule.start_images, wanted)))
        batches = Batches(views, trained, schedule.batch, seed, thinning=thinning)
        if schedule.augment.fixed_views and views.start > 1:
            views.cache(batches.items(steps))
        enough = (schedule.remember or len(images)) * head.classes
        if head.uses_means and schedule.augment.fixed_views == 1 and enough < len(images):
            last = LastSteps(batches, steps, 2 * enough // schedule.batch, classifier.memory.means[0])
        objective = Objective(classifier, views, schedule.losses, last=last)
        steps = loop.train(objective, groups, batches, steps, schedule, config, seed, reporter, checkpoint)
    adapt.merge(backbone)

    # Remember.
    seen, known = last.found() if last else (trained[:0], None)
    remembered = _remembered(views, schedule.remember, torch.cat([seen, held_out]), seed)
    fitted = lesson.finish(torch.cat([seen, remembered[~torch.isin(remembered, seen)]]), known)
    return Outcome(fitted, steps if groups else 0, frozen_stages, plan, held_out=held_out)


def _planned(schedule: BaseSchedule, backbone: Backbone, sizes: list[int]) -> tuple[BaseSchedule, int]:
    """The schedule for classes of these sizes, and its steps.

    Images enough for more than `steps` steps go into larger batches first, which cost less for each image. Adam's
    rates grow with the square root of the batch, and SGD's in proportion to it. Where the budget decides the
    steps, the rates are those for a short training, and fall with the square root of a longer one.
    """
    images, rows = sum(sizes), schedule.epochs * sum(sizes)
    if schedule.steps == "auto":
        rows = max(
            rows, min(budget.training_images(schedule, backbone, sizes), (schedule.max_epochs or _MOST_PASSES) * images)
        )
        fewest, batch = 0, min(schedule.max_batch or 2 * schedule.batch, int(rows) // _ENOUGH_STEPS // 2 * 2)
        if rows < 2 * images:
            # Crops keep images from being learned by heart, which takes more passes than these.
            schedule = schedule.model_copy(update={"augment": schedule.augment.model_copy(update={"crop": 1.0})})
    else:
        fewest, batch = schedule.steps, min(schedule.max_batch or 0, int(rows) // max(schedule.steps, 1) // 2 * 2)
    batch = max(batch, schedule.batch)
    steps = math.ceil(min(max(fewest, rows / batch), (schedule.max_epochs or math.inf) * images / batch))
    gain = (batch / schedule.batch) ** (0.5 if schedule.optimizer == "adamw" else 1)
    if schedule.steps == "auto" and steps > _SHORT:
        gain *= math.sqrt(_SHORT / steps)
    rates = {"lr": gain * schedule.lr, "backbone_lr": gain * schedule.backbone_lr}
    return schedule.model_copy(update={"batch": batch, **rates}), steps


def _thinning(schedule: BaseSchedule, classifier: Classifier) -> Thinning | None:
    """Only where patches are a set, for the backbone and for the head."""
    backbone, patches = classifier.backbone, classifier.backbone.grid**2
    if not (schedule.drop_patches and schedule.blocks and classifier.head.uses_means) or not backbone.drops_patches:
        return None
    return Thinning(patches, budget.kept_patches(schedule, patches), schedule.drop_until)


def _remembered(views: Views, limit: int | None, sure: Tensor, seed: int) -> Tensor:
    """The images `sure`, and others until each class has `limit`."""
    if not limit:
        return views.new
    return memory.spread_over_each_class(views.labels(views.new), limit, seed, torch.isin(views.new, sure))
