"""Time and memory of each stage of the method, on a backbone or on plain layer shapes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ckpd_fast import adapt, runtime
from ckpd_fast.data.folders import unlabelled
from ckpd_fast.measure.meter import Reading, measure
from ckpd_fast.models import load_backbone
from ckpd_fast.ops.gemm import FastLinears
from ckpd_fast.ops.selfcheck import guard
from ckpd_fast.training.adaptation import adaptable_blocks

_BATCH = 20


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: Tensor
    tokens: int
    """For each image."""
    layers: list[str] | None = None


@dataclass(frozen=True)
class Stage:
    name: str
    reading: Reading
    amount: int
    unit: str


class Shapes(nn.Module):
    """Linear layers side by side. Each reads its own first channels of one input, so none shares statistics."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(d_in, d_out) for d_out, d_in in shapes)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(x[..., : layer.weight.shape[1]]).mean() for layer in self.layers])  # type: ignore[index]


def of_shapes(texts: Sequence[str], repeat: int, images: int, tokens: int) -> Workload:
    """Random layers and inputs, for shapes typed as `OUTxIN`."""
    shapes = []
    for text in texts:
        if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX×*,]\s*([1-9]\d*)\s*", text)):
            raise ValueError(f"--shape: expected OUTxIN, such as 3072x768, got {text!r}")
        shapes.append((int(match[1]), int(match[2])))
    inputs = torch.randn(images, tokens, max(d_in for _, d_in in shapes))
    return Workload(Shapes(shapes * repeat).requires_grad_(False), inputs, tokens)


def of_backbone(name: str, image_size: int | None, pretrained: bool, images: int, data: Path | None) -> Workload:
    """The layers of a backbone's blocks, on images spread evenly over the folder `data`, or on noise."""
    backbone = load_backbone(name, image_size, pretrained)
    if data is None:
        inputs = torch.rand(images, 3, backbone.image_size, backbone.image_size)
    else:
        samples = list(unlabelled([data]))
        inputs = backbone.preprocess.batch(samples[:: max(1, len(samples) // images)][:images]) / 255
    layers = [f"net.{name}.*" for name in adaptable_blocks(backbone)]
    return Workload(backbone, inputs, 1 + backbone.grid**2, layers)


def profile(
    work: Workload, rank: int, top_k: int, device: torch.device, precision: str, trace: Path | None
) -> tuple[list[Stage], adapt.Statistics, adapt.Plan]:
    """Run one session's stages once, after a warm-up on one image. `trace` is a file for a Chrome trace."""
    guard(device)
    model, batches = work.model.to(device), work.inputs.to(device).split(_BATCH)
    tokens = len(work.inputs) * work.tokens
    stages = []

    @contextmanager
    def stage(name: str, amount: int, unit: str) -> Iterator[None]:
        with measure(device) as reading, torch.profiler.record_function(name):
            yield
        stages.append(Stage(name, reading, amount, unit))

    with runtime.autocast(precision, device):
        layers = len(adapt.calibrate(model, [batches[0][:1]], work.layers).layers)
    with torch.profiler.profile() if trace else nullcontext() as profiler:
        with runtime.autocast(precision, device):
            with stage("forward", tokens, "tokens"), torch.no_grad(), FastLinears():
                for batch in batches:
                    model(batch)
            with stage("replay", tokens, "tokens"):
                stats = adapt.calibrate(model, batches, work.layers)
        with stage("decompose", layers, "layers"):
            plan = adapt.decompose(model, stats, rank, min(top_k, layers))
        with stage("inject", len(plan.selected), "layers"):
            adapt.inject(model, plan)
        with stage("train step", len(batches[0]) * work.tokens, "tokens"):
            with runtime.autocast(precision, device):
                loss = model(batches[0]).float().square().mean()
            loss.backward()
        with stage("merge", len(plan.selected), "layers"):
            adapt.merge(model)
    if trace and profiler:
        trace.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(trace))
    return stages, stats, plan
