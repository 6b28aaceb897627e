"""The training loop: steps, their learning rate, reports and checkpoints. It knows no recipe."""

import math
import time
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckpd_fast import adapt, runtime
from ckpd_fast.config.schema import Config, Schedule
from ckpd_fast.events import Reporter
from ckpd_fast.seeds import seeded
from ckpd_fast.storage.checkpoint import Checkpoint
from ckpd_fast.training.batches import Batches
from ckpd_fast.training.objective import Objective
from ckpd_fast.training.step import Stepper

# Reading a loss waits for the GPU, so losses are read this many at a time.
_GPU_REPORT_STEPS = 25


def count_steps(schedule: Schedule, images: int) -> int:
    return max(schedule.steps, math.ceil(schedule.epochs * images / schedule.batch))


def lr_scale(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up over a share of the steps, then cosine decay."""
    rising = int(warmup * steps)
    return (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def train(
    objective: Objective,
    groups: list[dict[str, Any]],
    batches: Batches,
    steps: int,
    schedule: Schedule,
    config: Config,
    seed: int,
    reporter: Reporter,
    checkpoint: Checkpoint | None,
) -> None:
    """Raises FloatingPointError if the loss or a weight stops being finite. No such state reaches a checkpoint."""
    adapt.train_adapters(objective.classifier.backbone)
    stepper, warmup = Stepper(objective, groups, schedule, config.runtime), schedule.warmup
    draws = config.adapt.dropout or objective.terms or objective.classifier.head.stochastic
    checkpoint = checkpoint and replace(checkpoint, extras=objective.kept)
    first = checkpoint.restore(stepper.optimizer) if checkpoint else 0
    device = stepper.parameters[0].device
    report_steps = _GPU_REPORT_STEPS if device.type == "cuda" else 1
    losses: list[Tensor] = []
    saved = time.monotonic()
    with reporter.stage("train"), closing(stepper):
        for step in range(first, steps):
            with seeded(seed, "dropout", step, runtime.rank(), device=device) if draws else nullcontext():
                losses.append(stepper(batches.at(step), lr_scale(step, steps, warmup)))
            if len(losses) < report_steps and step + 1 < steps:
                continue
            for done, loss in enumerate(runtime.add_up(torch.stack(losses)).tolist(), step + 2 - len(losses)):
                if not math.isfinite(loss):
                    raise _diverged(f"the loss is {loss} at step {done}")
                reporter.emit("step", step=done, steps=steps, loss=loss, lr_scale=lr_scale(done - 1, steps, warmup))
            losses.clear()
            due = runtime.rank() == 0 and time.monotonic() - saved >= config.runtime.checkpoint_seconds
            if checkpoint and due and _finite(stepper):
                checkpoint.save(stepper.optimizer, step + 1)
                saved = time.monotonic()
    if not _finite(stepper):
        raise _diverged("the last step left weights that are not finite")


def _finite(stepper: Stepper) -> bool:
    return bool(torch.nn.utils.get_total_norm(stepper.parameters).isfinite())


def _diverged(symptom: str) -> FloatingPointError:
    return FloatingPointError(f"training diverged: {symptom}. The model is as it was; lower lr or backbone_lr")
