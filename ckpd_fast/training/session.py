"""One session under the strict protocol: it sees its own images and the memory, and nothing else."""

import copy
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckpd_fast import adapt, runtime
from ckpd_fast.config.schema import FIXED_BY_BASE, Schedule
from ckpd_fast.data.decoding import Sample
from ckpd_fast.data.pixels import Images, decode_all
from ckpd_fast.data.splits import by_class
from ckpd_fast.events import Callback, Reporter
from ckpd_fast.inference import confidence
from ckpd_fast.inference.scoring import inference
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.seeds import derive_seed, seeded
from ckpd_fast.state import State, lineage
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import admission, memory
from ckpd_fast.training.adaptation import Replay, first_stage, layer_name, open_backbone
from ckpd_fast.training.anchors import Anchors
from ckpd_fast.training.batches import Batches, Rehearsal
from ckpd_fast.training.feed import Feed
from ckpd_fast.training.focus import Focus
from ckpd_fast.training.step import Stepper, parameter_groups
from ckpd_fast.training.trainer import count_steps, train

# Judging a session, choosing its subspace and starting its prototypes need no more images than this from each class.
_SAMPLE = 16
# Tokens that the old classes' covariances should be taken over.
_REPLAY_ROWS = 3072


def learn(
    state: State,
    samples: Sequence[Sample],
    callback: Callback | None,
    checkpoint: Path | None,
    resume: bool,
    extend: bool = False,
) -> State:
    """The state after learning `samples`. `state` itself is never changed, so a failure loses nothing."""
    groups = by_class(samples)
    latest = state.history[-1] if resume and state.history else {"new_classes": []}
    repeated = bool(groups) and list(groups) == sorted(latest["new_classes"] + latest.get("extended_classes", []))
    if not repeated:
        admission.check_classes(state, groups, extend)
    admission.check_recipe(state)
    guard(state.device, state.classifier.head.ops)

    known = set(state.classes)
    new, extended = ([name for name in groups if (name in known) == kind] for kind in (False, True))
    reporter = Reporter(callback, len(state.history), state.device)
    ordered = [sample for group in groups.values() for sample in group]
    prepare, budget = state.classifier.backbone.preprocess, state.config.runtime.cache_mb << 20
    with runtime.failing_together(runtime.world_size() > 1):
        images = decode_all(ordered, [*state.classes, *new], prepare, budget, reporter)
    if repeated and images.digest == state.history[-1]["digest"]:
        if _identity(replace(state, history=state.history[:-1]), images) != state.history[-1]["id"]:
            raise ValueError(
                "the model has already learned these images with other settings; there is nothing to resume"
            )
        return state
    admission.check_classes(state, groups, extend)

    identity = _identity(state, images)
    layout = _hash([name for name, _ in state.classifier.backbone.named_parameters()])
    progress = Checkpoint(checkpoint, identity, resume, layout) if checkpoint else None
    if progress:
        progress.check()
    with torch.enable_grad():
        session = Session(state, images, len(new), reporter)
        session.judge()
        session.open(state.carried)
        session.train(progress)
        trained = adapt.merge(session.classifier.backbone)
        session.remember()

    record = {"id": identity, "images": len(images), "digest": images.digest}
    record |= {"new_classes": new, "extended_classes": extended, "confusable": []} | session.describe()
    learned = replace(
        state,
        classifier=session.classifier.requires_grad_(False).eval(),
        history=[*state.history, record],
        carried=(trained or state.carried)
        if adapt.METHODS.find("adapt.method", state.config.adapt.method).once
        else None,
    )
    if known:
        record["confusable"] = confidence.confusable(learned, list(groups), len(known))
    reporter.emit("session", **copy.deepcopy(record))
    return learned


def _identity(state: State, images: Images) -> str:
    """A name for the session that is the same whenever the model before it, its settings and its images are."""
    config = state.config
    if state.history:
        parts: list[object] = [lineage(state.history)[-1], config.identity({"seed", "session", "adapt"})]
    else:
        parts = [config.base_seed, config.identity(set(FIXED_BY_BASE))]
    return _hash([images.digest, *parts])


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class Session:
    """The steps of `learn`, on a copy of the model. Its feed numbers the session's own images, then the memory's."""

    def __init__(self, state: State, images: Images, new: int, reporter: Reporter) -> None:
        config = self.config = state.config
        self.images, self.reporter = images, reporter
        self.old = len(state.classes)
        # A few stored images hold the old classes against small changes only.
        rate = config.session.backbone_lr * min(1, self.old / config.session.full_memory)
        self.schedule: Schedule = config.session.model_copy(update={"backbone_lr": rate}) if self.old else config.base
        self.seed = derive_seed(config.seed if self.old else config.base_seed, len(state.history))
        classifier = self.classifier = copy.deepcopy(state.classifier)

        self.labels = torch.cat([images.labels, torch.arange(self.old)])
        self.lesson = memory.Lesson(self.labels, state.classifier.memory.statistics(), config.session.whiten)
        pixels = images.pixels, classifier.memory.images.cpu()
        start = first_stage(classifier.backbone, config.adapt) if self.old else 0
        self.feed = Feed(classifier.backbone, start, pixels, self.schedule.augment, config.runtime, self.seed)
        self.sample = memory.first_of_each_class(images.labels, _SAMPLE)
        with seeded(self.seed, "head", device=state.device):
            classifier.grow(new)

        self.rehearses = bool(self.old) and config.session.replay is not None
        self.steps = count_steps(self.schedule, len(images) if self.rehearses else len(self.labels))
        if not self.old and (most := config.base.max_epochs):
            self.steps = min(self.steps, math.ceil(most * len(images) / config.base.batch))
        if classifier.head.uses_means and classifier.head.classes == 1:
            self.steps = 0  # there is nothing to tell it from
        self.margin: float | None = None
        self.separated = False
        self.plan: adapt.Plan | None = None
        self.focus: Focus | None = None
        self.reused = torch.zeros(len(self.labels), dtype=torch.bool)
        self.groups: list[dict[str, Any]] = []

    def judge(self) -> None:
        """Classes that the model already tells apart get no training."""
        wanted = self.config.session.margin
        if self.old and wanted is not None and self.classifier.head.uses_means:
            labels = self.labels[self.sample].to(self.classifier.backbone.device)
            self.margin = self.classifier.head.margin(self._summaries(self.sample, "judge"), labels)
            if self.margin is not None and self.margin >= wanted:
                self.separated, self.steps = True, 0
                # Without their views, its few images say that much less about the scatter.
                views = max(self.schedule.augment.fixed_views, 1)
                self.lesson = self.lesson._replace(whiten=self.lesson.whiten / views)

    def open(self, carried: adapt.Plan | None) -> None:
        """Choose what trains: in the base session the last blocks, and later what the method opens."""
        backbone = self.classifier.backbone
        if self.steps and self.schedule.backbone_lr:
            if self.old:
                replay = Replay(self.feed, self._replayed(), self.sample)
                self.plan = open_backbone(backbone, self.config, carried, replay, self.seed, self.reporter)
            else:
                backbone.unfreeze(self.config.base.blocks)
        self.groups = parameter_groups(self.classifier, self.schedule) if self.steps else []
        self.frozen_stages = backbone.frozen_stages()
        if self.groups:
            self.feed.move_to(self.frozen_stages)

    def train(self, checkpoint: Checkpoint | None) -> None:
        if not self.groups:
            return
        config, schedule, head = self.config, self.schedule, self.classifier.head
        if head.uses_means:
            self._keep_means(self._with_views(self.sample, 2), last=False)
        batches = self._batches()
        distills = self.old and config.session.distill and self.frozen_stages < self.classifier.backbone.stages
        anchors = None
        if distills or (schedule.augment.fixed_views and self.feed.start):
            used = torch.cat([batches.at(step).items for step in range(self.steps)]).unique()
            if schedule.augment.fixed_views:
                self.feed.keep(used, self.reporter)
            if distills and len(old := used[used % len(self.labels) >= len(self.images)]):
                anchors = Anchors(old, self._summaries(old, "replay"), config.session.distill)
        # Mixup blends pairs of rows, which sampling would part.
        if not self.old and config.base.focus < 1 and not schedule.augment.mixup:
            width = head.summary_shape[0] if head.uses_means and config.base.remember else 0
            first = round(config.base.focus_after * self.steps)
            self.focus = Focus(config.base.focus, first, len(self.images), width, self.classifier.backbone.device)
            checkpoint = checkpoint and replace(checkpoint, extras=(self.focus.summaries, self.focus.seen))
        adapt.train_adapters(self.classifier.backbone)
        train(
            Stepper(
                self.classifier,
                self.groups,
                self.feed,
                schedule,
                config.runtime,
                anchors,
                self.focus,
            ),
            batches,
            self.steps,
            warmup=schedule.warmup,
            seed=self.seed if config.adapt.dropout or schedule.losses or head.stochastic else None,
            reporter=self.reporter,
            checkpoint=checkpoint,
            checkpoint_seconds=config.runtime.checkpoint_seconds,
        )

    def remember(self) -> None:
        base, labels = self.config.base, self.images.labels
        chosen = torch.arange(len(labels))
        if not self.old and base.remember:
            if self.focus:
                # A small class is worth a fresh pass.
                self.reused = self.focus.seen & (labels.bincount()[labels] > base.remember)
            chosen = memory.spread_over_each_class(labels, base.remember, self.seed, self.reused)
        self._keep_means(self._with_views(chosen, self.schedule.augment.fixed_views), last=True)
        memory.keep_images(self.classifier, self.images, self.old, self.seed)

    def describe(self) -> dict[str, Any]:
        plan = self.plan or adapt.Plan({}, [], {})
        return {
            "margin": self.margin,
            "steps": self.steps if self.groups else 0,
            "changed_backbone": self.frozen_stages < self.classifier.backbone.stages,
            "frozen_stages": self.frozen_stages,
            "layers": [layer_name(name) for name in plan.selected],
            "ranks": [len(plan.factors[name][1]) for name in plan.selected],
            "scores": {
                layer_name(name): score if math.isfinite(score) else None for name, score in plan.scores.items()
            },
            "stages": dict(self.reporter.seconds),
        }

    def _batches(self) -> Batches:
        s, head = self.config.session, self.classifier.head
        pool = torch.repeat_interleave(
            torch.where(torch.arange(self.old) < head.base_classes, s.base_weight, s.novel_weight)
        )
        rehearsal = (
            Rehearsal(
                s.replay or 0, memory.rehearsal_odds(self.classifier, self.images.labels.unique(), self.old, s.nearest)
            )
            if self.rehearses
            else None
        )
        return Batches(
            self.labels,
            self.schedule.batch,
            pool,
            s.means if self.old else 0,
            self.schedule.augment,
            self.seed,
            rehearsal,
        )

    def _replayed(self) -> Tensor:
        """The memory's images. Too few of them would leave directions that old classes do use looking unused."""
        images, backbone = torch.arange(len(self.images), len(self.labels)), self.classifier.backbone
        wanted = math.ceil(_REPLAY_ROWS / (self.old * backbone.grid**2)) if self.config.adapt.contrast else 1
        views = range(max(1, min(wanted, self.schedule.augment.fixed_views)))
        return torch.cat([images + view * len(self.labels) for view in views])

    def _with_views(self, images: Tensor, views: int) -> Tensor:
        """These images and, where the head will learn from their scatter, more views of a sample of them."""
        if not (self.old and self.config.session.whiten and self.classifier.head.uses_means) or self.separated:
            return images
        views = min(views, self.schedule.augment.fixed_views)
        return torch.cat([images, *(self.sample + view * len(self.labels) for view in range(1, views))])

    def _keep_means(self, items: Tensor, last: bool) -> None:
        if not last and self.schedule.augment.fixed_views:
            self.feed.keep(items, self.reporter)
        memory.keep_means(
            self.classifier, self._summarise, self.lesson, items, self.feed.chunk_size, self.reporter, last
        )

    def _summaries(self, items: Tensor, stage: str) -> Tensor:
        """On every rank."""
        self.feed.keep(items, self.reporter)
        found = torch.zeros(len(items), *self.classifier.head.summary_shape, device=self.classifier.backbone.device)
        for chunk in self.reporter.track(stage, runtime.my_chunks(len(items), self.feed.chunk_size)):
            found[chunk] = self._summarise(items[chunk])
        return runtime.add_up(found)

    def _summarise(self, items: Tensor) -> Tensor:
        if self.focus and (reused := self.reused[items]).any():
            found = self.focus.summaries[items]
            if not reused.all():
                found[~reused] = self._summarise(items[~reused])
            return found
        x = self.feed.fixed(items)
        with inference(self.config.runtime.precision, x.device):
            return self.classifier.summarise(x, self.feed.start)
