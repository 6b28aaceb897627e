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
from ckpd_fast.data.splits import by_class
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.seeds import derive_seed, seeded
from ckpd_fast.state import State
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training import admission, memory
from ckpd_fast.training.adaptation import layer_name, open_backbone
from ckpd_fast.training.batches import Batches
from ckpd_fast.training.events import Callback, Reporter
from ckpd_fast.training.feed import Feed
from ckpd_fast.training.pixels import Images, decode_all
from ckpd_fast.training.step import Stepper, parameter_groups
from ckpd_fast.training.trainer import count_steps, train

# Prototypes that only start a base session's training need no more images than this from each class.
_STARTING_IMAGES = 16


def learn(
    state: State, samples: Sequence[Sample], callback: Callback | None, checkpoint: Path | None, resume: bool
) -> State:
    """The state after learning `samples`. `state` itself is never changed, so a failure loses nothing."""
    groups = by_class(samples)
    repeated = resume and bool(state.history) and list(groups) == state.history[-1]["new_classes"]
    if not repeated:
        admission.check_classes(state, groups)
    admission.check_recipe(state)
    guard(state.device)

    reporter = Reporter(callback, len(state.history), state.device)
    ordered = [sample for group in groups.values() for sample in group]
    prepare, budget = state.classifier.backbone.preprocess, state.config.runtime.cache_mb << 20
    images = decode_all(ordered, [*state.classes, *groups], prepare, budget, reporter)
    if repeated and images.digest == state.history[-1]["digest"]:
        return state
    admission.check_classes(state, groups)

    identity = _identity(state, images)
    with torch.enable_grad():
        session = Session(state, images, len(groups), reporter)
        session.train(Checkpoint(checkpoint, identity, resume) if checkpoint else None)
        trained = adapt.merge(session.classifier.backbone)
        session.remember()

    record = {"id": identity, "images": len(images), "digest": images.digest, "new_classes": list(groups)}
    record |= session.describe()
    reporter.emit("session", **copy.deepcopy(record))
    return replace(
        state,
        classifier=session.classifier.requires_grad_(False).eval(),
        history=[*state.history, record],
        carried=trained if adapt.METHODS.find("adapt.method", state.config.adapt.method).once else None,
    )


def _identity(state: State, images: Images) -> str:
    """A name for the session that is the same whenever the model before it, its settings and its images are."""
    config = state.config
    if state.history:
        parts = [state.history[-1]["id"], config.identity({"seed", "session", "adapt"})]
    else:
        parts = [config.base_seed, config.identity(set(FIXED_BY_BASE))]
    return hashlib.sha256(json.dumps([images.digest, *parts], sort_keys=True).encode()).hexdigest()[:16]


class Session:
    def __init__(self, state: State, images: Images, new: int, reporter: Reporter) -> None:
        config = self.config = state.config
        self.images, self.reporter = images, reporter
        self.old = len(state.classes)
        self.schedule: Schedule = config.session if self.old else config.base
        self.seed = derive_seed(config.seed if self.old else config.base_seed, len(state.history))
        classifier = self.classifier = copy.deepcopy(state.classifier)

        # Image numbers count through the session's own images, then the memory's.
        self.labels = torch.cat([images.labels, torch.arange(self.old)])
        pixels = torch.cat([images.pixels, classifier.memory.images.cpu()]) if self.old else images.pixels
        self.steps = count_steps(self.schedule, len(pixels))
        self.plan = None
        if self.steps and self.schedule.backbone_lr:
            if self.old:
                self.plan = open_backbone(classifier, config, state.carried, self.seed, reporter)
            else:
                classifier.backbone.unfreeze(config.base.blocks)
        with seeded(self.seed, "head", device=state.device):
            classifier.grow(new)
        self.groups = parameter_groups(classifier, self.schedule) if self.steps else []
        self.changes_backbone = any(parameter.requires_grad for parameter in classifier.backbone.parameters())
        self.feed = Feed(classifier.backbone, pixels, self.schedule.augment, config.runtime, self.seed)

    def train(self, checkpoint: Checkpoint | None) -> None:
        if not self.groups:
            return
        config, schedule = self.config, self.schedule
        self.feed.fill_cache(self.reporter)
        if self.classifier.head.uses_means:
            self._keep_means(memory.first_of_each_class(self.images.labels, _STARTING_IMAGES))

        is_base = torch.arange(self.old) < self.classifier.head.base_classes
        pool = torch.repeat_interleave(torch.where(is_base, config.session.base_weight, config.session.novel_weight))
        mean_rows = config.session.means if self.old else 0
        train(
            Stepper(self.classifier, self.groups, self.feed, schedule, config.runtime),
            Batches(self.labels, schedule.batch, pool, mean_rows, schedule.augment, self.seed),
            self.steps,
            warmup=schedule.warmup,
            seed=self.seed if config.adapt.dropout or schedule.losses or self.classifier.head.stochastic else None,
            reporter=self.reporter,
            checkpoint=checkpoint,
            checkpoint_seconds=config.runtime.checkpoint_seconds,
        )

    def remember(self) -> None:
        self._keep_means(torch.arange(len(self.images)))
        memory.keep_images(self.classifier, self.images, self.seed)

    def describe(self) -> dict[str, Any]:
        plan = self.plan or adapt.Plan({}, [], {})
        return {
            "steps": self.steps if self.groups else 0,
            "changed_backbone": self.changes_backbone,
            "layers": [layer_name(name) for name in plan.selected],
            "ranks": [len(plan.factors[name][1]) for name in plan.selected],
            "scores": {
                layer_name(name): score if math.isfinite(score) else None for name, score in plan.scores.items()
            },
            "stages": dict(self.reporter.seconds),
        }

    def _keep_means(self, chosen: Tensor) -> None:
        size = self.config.runtime.micro_batch
        memory.keep_means(self.classifier, self._summarise, self.images.labels, chosen, size, self.reporter)

    def _summarise(self, numbers: Tensor) -> Tensor:
        x = self.feed.fixed(numbers)
        with runtime.autocast(self.config.runtime.precision, x.device):
            return self.classifier.summarise(x, self.feed.start)
