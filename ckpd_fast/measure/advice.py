"""Which settings would speed a stage up, and by how much, from the profile's own times and from timed matmuls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckpd_fast import ops
from ckpd_fast.measure.ceiling import linear_rate
from ckpd_fast.measure.counting import Work
from ckpd_fast.measure.following import ROOT
from ckpd_fast.ops.backends import recording
from ckpd_fast.runtime import has_fast_bf16

FORWARD, CALIBRATE, DECOMPOSE, STEP = "forward", "calibrate", "decompose", "train step"
_WORTH_SAYING = 1.05
_MOST_ROWS = 4096  # A matmul's rate has levelled off by then.


@dataclass(frozen=True)
class Measured:
    """One stage, by layer."""

    seconds: Mapping[str, float]
    work: Mapping[str, Work]

    def gain(self, saved: float) -> float:
        total = sum(self.seconds.values())
        return total / max(total - saved, total / 100)


def advise(stages: Mapping[str, Measured], chosen: Sequence[str], device: torch.device) -> list[dict[str, Any]]:
    """By stage, the largest gain first. A `bound` is the most that the setting could give."""
    found = [
        {"stage": stage, "setting": setting, "gain": gain, "bound": bound, "cost": cost}
        for stage, setting, gain, bound, cost in _candidates(stages, chosen, device)
        if gain >= _WORTH_SAYING
    ]
    return sorted(found, key=lambda each: (list(stages).index(each["stage"]), each["bound"], -each["gain"]))


def _candidates(
    stages: Mapping[str, Measured], chosen: Sequence[str], device: torch.device
) -> Iterator[tuple[str, str, float, bool, str]]:
    for dtype, setting, cost in _precisions(device):
        for name in (name for name in stages if name != DECOMPOSE):
            yield name, setting, stages[name].gain(_saved_in(dtype, stages[name], device)), False, cost
    if DECOMPOSE in stages:
        plain, setting = stages[FORWARD].seconds, "calibrate(layers=plan.selected)"
        for name, kept in ((CALIBRATE, plain), (DECOMPOSE, {})):
            others = {layer: time for layer, time in stages[name].seconds.items() if not _holds(layer, chosen)}
            saved_there = sum(time - kept.get(layer, 0) for layer, time in others.items())
            yield name, setting, stages[name].gain(saved_there), False, "later runs keep this run's choice of layers"
    for name in (name for name in (FORWARD, STEP) if name in stages):
        stage = stages[name]
        light = sum(
            time for layer, time in stage.seconds.items() if layer not in stage.work or not stage.work[layer].flops
        )
        yield name, "torch.compile(model)", stage.gain(light), True, "the time to compile"


def _holds(module: str, layers: Sequence[str]) -> bool:
    """A fused projection is a layer, and no module."""
    return module == ROOT or module in layers or any(layer.rpartition(".")[0] == module for layer in layers)


def _precisions(device: torch.device) -> Iterator[tuple[torch.dtype, str, str]]:
    with recording() as choices, torch.no_grad():
        ops.int8_linear(torch.ones(1, 16, device=device), torch.ones(16, 16, device=device))
    if any(choice.backend == "native" for choice in choices.values()):
        yield torch.int8, "ckpd.patch(model, batches)", "each layer's output is off by 1 to 2%"
    if has_fast_bf16(device):
        yield torch.bfloat16, f'torch.autocast("{device.type}", torch.bfloat16)', "each layer's output is off by 0.3%"


def _saved_in(dtype: torch.dtype, stage: Measured, device: torch.device) -> float:
    """Each product with a frozen weight is timed in `dtype`, at its own shape, against its part of the layer's time."""
    saved = 0.0
    for layer, work in stage.work.items():
        for rows, inner, columns in work.linears:
            flops = 2 * rows * inner * columns
            near = min(1 << (rows - 1).bit_length(), _MOST_ROWS)  # so that batches of many lengths share a timing
            rate = linear_rate(device, dtype, near, inner, min(columns, _MOST_ROWS), torch.get_num_threads())
            saved += stage.seconds.get(layer, 0) * flops / work.flops - flops / rate
    return saved
