"""The training loop: steps, their learning rate, reports and checkpoints. It knows no recipe."""

import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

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
# `stop_loss` is compared with the mean loss of so many steps.
_WINDOW = 10


class Pause(NamedTuple):
    """Before this step, training asks whether to go on. It says whether it has resumed from beyond that point."""

    step: int
    goes_on: Callable[[bool], bool]


class Pace:
    """Where each step stands in the schedule: a linear warm-up over a share of the steps, then cosine decay.

    Once the loss of some steps in a row is below `stop_loss`, the rest of the schedule is run through in a few steps.
    """

    def __init__(self, planned: int, schedule: Schedule) -> None:
        self._planned, self._rising, self._stop_loss = planned, int(schedule.warmup * planned), schedule.stop_loss
        # The step at which the hurry begins, and the sum of the losses since the last look. A checkpoint holds them.
        self._state = torch.tensor([planned, 0], dtype=torch.float64)
        self.kept = (self._state,) if schedule.stop_loss else ()

    @property
    def steps(self) -> int:
        return min(self._planned, int(self._state[0]) + max(_WINDOW, self._planned // 10))

    def progress(self, step: int) -> float:
        return self._place(step) / self._planned

    def lr_scale(self, step: int) -> float:
        place, rising = self._place(step), self._rising
        if place < rising:
            return min(1, (place + 1) / rising)
        return (1 + math.cos(math.pi * (place - rising) / (self._planned - rising))) / 2

    def see(self, done: int, loss: float) -> None:
        """The loss of each step, in order."""
        self._state[1] += loss
        if self._stop_loss and done % _WINDOW == 0:
            if self._state[1] / _WINDOW < self._stop_loss:
                self._state[0] = min(int(self._state[0]), done)
            self._state[1] = 0

    def _place(self, step: int) -> float:
        begun = int(self._state[0])
        return step if step < begun else begun + (step - begun) * (self._planned - begun) / (self.steps - begun)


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
    pause: Pause | None = None,
) -> int:
    """Take at most `steps` steps, and return how many.

    Raises FloatingPointError if the loss or a weight stops being finite. No such state reaches a checkpoint.
    """
    adapt.train_adapters(objective.classifier.backbone)
    stepper, pace = Stepper(objective, groups, schedule, config.runtime), Pace(steps, schedule)
    draws = config.adapt.dropout or objective.terms or objective.classifier.head.stochastic
    checkpoint = checkpoint and replace(checkpoint, extras=pace.kept)
    first = checkpoint.restore(stepper.optimizer) if checkpoint else 0
    device = stepper.parameters[0].device
    report_steps = 1 if device.type != "cuda" else _WINDOW if schedule.stop_loss else _GPU_REPORT_STEPS
    losses: list[Tensor] = []
    saved = time.monotonic()
    with reporter.stage("train"), closing(stepper):
        for step in range(first, steps):
            if step >= pace.steps:
                break
            if pause and step == max(first, pause.step) and _finite(stepper) and not pause.goes_on(step > pause.step):
                return step
            with seeded(seed, "dropout", step, runtime.rank(), device=device) if draws else nullcontext():
                losses.append(stepper(batches.at(step, pace.progress(step)), pace.lr_scale(step)))
            if (step + 1) % report_steps and step + 1 < pace.steps and not (pause and step + 1 == pause.step):
                continue
            for done, loss in enumerate(runtime.add_up(torch.stack(losses)).tolist(), step + 2 - len(losses)):
                if not math.isfinite(loss):
                    raise _diverged(f"the loss is {loss} at step {done}")
                pace.see(done, loss)
                reporter.emit("step", step=done, steps=pace.steps, loss=loss, lr_scale=pace.lr_scale(done - 1))
            losses.clear()
            due = runtime.rank() == 0 and time.monotonic() - saved >= config.runtime.checkpoint_seconds
            # A checkpoint lacks the features of the last steps, so a resumed session takes them all again.
            if checkpoint and due and not (objective.last and step >= objective.last.first) and _finite(stepper):
                checkpoint.save(stepper.optimizer, step + 1)
                saved = time.monotonic()
    if not _finite(stepper):
        raise _diverged("the last step left weights that are not finite")
    if pace.steps < steps:
        reporter.note(f"Training ended after {pace.steps} of {steps} steps: these images had little more to teach.")
    return pace.steps


def _finite(stepper: Stepper) -> bool:
    return bool(torch.nn.utils.get_total_norm(stepper.parameters).isfinite())


def _diverged(symptom: str) -> FloatingPointError:
    return FloatingPointError(f"training diverged: {symptom}. The model is as it was; lower lr or backbone_lr")
