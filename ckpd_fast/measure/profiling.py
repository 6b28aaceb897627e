"""`profile`: where a model's time goes in each stage of the method, layer by layer, and what would help."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ckpd_fast import adapt, seeds
from ckpd_fast.measure import ceiling, counting
from ckpd_fast.measure.advice import CALIBRATE, DECOMPOSE, FORWARD, STEP, Measured, advise
from ckpd_fast.measure.environment import describe, machine_name
from ckpd_fast.measure.following import ROOT, Follower
from ckpd_fast.measure.meter import Reading, measure
from ckpd_fast.measure.stopwatch import Stopwatch
from ckpd_fast.report.profile import Profile, bottleneck
from ckpd_fast.runtime import in_eval_mode

_MOST_BATCHES = 1000
# A stage is repeated until it has taken this long, and its fastest run counts: other programs only ever slow it.
_ENOUGH_SECONDS, _MOST_RUNS = 2.0, 7

Run = Callable[[Follower | None], Any]


def profile(
    model: nn.Module,
    batches: Iterable[Any],
    rank: int = 128,
    top_k: int | None = 6,
    *,
    layers: Sequence[str] | None = None,
    forward: Callable[[nn.Module, Any], Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
) -> Profile:
    """Time a forward pass, calibration, decomposition and a training step, for each layer of any model.

    The result prints as a table, with the bottleneck and the settings that would help. Each stage runs at least three
    times: as it is, with a clock on every module, and with its arithmetic counted. The model runs eagerly, in eval mode
    and under the caller's autocast, and is left as it was. One that has adapters already, ours or PEFT's, is timed with
    those, in the forward pass and the training step alone.

    Args:
        batches: As for `calibrate`, and at most 1,000. The training step takes the first.
        rank: Of the adapters. It is lowered if no layer is so wide.
        top_k: How many layers get one; None for all.
        layers: Glob patterns for the candidates, as for `calibrate`.
        forward: `forward(model, batch)` runs the model and returns its output, for batches of any form.
        loss: `loss(output)` for the training step. By default the output's own loss, or else its mean square.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
        >>> report = ckpd.profile(model, [torch.randn(8, 50, 64)], rank=8, top_k=1)
        >>> [stage["name"] for stage in report.stages]
        ['forward', 'calibrate', 'decompose', 'train step']
    """
    given, device = _listed(batches), _device_of(model)
    trained = _adapters_of(model)
    profiler, call = _Profiler(model, device), forward or _caller(device)
    stats = plan = None

    def passes(_: object) -> None:
        with torch.no_grad():
            for batch in given:
                call(model, batch)

    def step(follower: Follower | None) -> None:
        value = (loss or _own_loss)(call(model, given[0]))
        if follower:
            follower.follow_backward(value)
        torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad], allow_unused=True)

    with _left_as_it_was(model, device):
        if not trained:
            # Bad batches and patterns are named here, before any time is spent.
            first = adapt.calibrate(model, given[:1], layers, forward=forward)
        profiler.stage(FORWARD, passes, warm_up=torch.no_grad()(lambda: call(model, given[0])))
        if not trained:
            found = adapt.find_layers(model, convolutions=True)
            sides = [min(found[name].shape) for name in first.layers]
            rank = min(rank, max(sides))
            top_k = top_k and min(top_k, sum(side >= rank for side in sides))
            del first
            stats = profiler.stage(CALIBRATE, lambda _: adapt.calibrate(model, given, layers, forward=forward))
            plan = profiler.decomposition(lambda _: adapt.decompose(model, stats, rank, top_k), found)
        with _adapted(model, plan):
            if any(p.requires_grad for p in model.parameters()):
                profiler.stage(STEP, step, warm_up=lambda: step(None))
        return Profile(profiler.record(stats, plan, rank), plan)


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"batches: expected an iterable of batches, got a {type(batches).__name__}; put it in a list")
    with seeds.restoring():
        given = list(islice(batches, _MOST_BATCHES + 1))
    if not 1 <= len(given) <= _MOST_BATCHES:
        raise ValueError(f"batches: expected 1 to {_MOST_BATCHES:,}, and a few are enough; use itertools.islice")
    return given


def _device_of(model: nn.Module) -> torch.device:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got a {type(model).__name__}")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        raise ValueError(f"model: expected its parameters on one CPU or GPU, got {sorted(map(str, devices))}")
    return devices.pop()


def _adapters_of(model: nn.Module) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules()) or bool(
        list(adapt.adapter_parameters(model))
    )


def _caller(device: torch.device) -> Callable[[nn.Module, Any], Any]:
    def call(model: nn.Module, batch: Any) -> Any:
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        if isinstance(inputs, Mapping):
            return model(**{key: x.to(device) if isinstance(x, Tensor) else x for key, x in inputs.items()})
        return model(inputs.to(device))

    return call


def _own_loss(output: Any) -> Tensor:
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"].mean()
    for leaf in tree_leaves(dict(output) if isinstance(output, Mapping) else output):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            return leaf.float().square().mean()
    raise ValueError("loss: no tensor of the model's output depends on its adapters; pass loss= or layers=")


@contextmanager
def _left_as_it_was(model: nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(seeds.restoring([device.index] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with in_eval_mode(model):
            yield


@contextmanager
def _adapted(model: nn.Module, plan: adapt.Plan | None) -> Iterator[None]:
    if plan is None:
        yield
        return
    before = [(parameter, parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
    adapt.inject(model, plan, freeze=True)
    try:
        yield
    finally:
        adapt.eject(model)
        for parameter, trains, grad in before:
            parameter.requires_grad_(trains).grad = grad


@dataclass(frozen=True)
class _Stage:
    reading: Reading
    """Without any clock on the layers."""
    watch: Stopwatch
    measured: Measured


class _Profiler:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._stages = model, device, dict[str, _Stage]()

    def stage(self, name: str, run: Run, warm_up: Callable[[], object] = lambda: None) -> Any:
        """`run` gives the stage's result."""
        warm_up()
        result, reading, watch = self._timed(run)
        counter = counting.Counter([p for p in self._model.parameters() if name != STEP or not p.requires_grad])
        with (follower := Follower(self._model, counter.switch)).following(), counter:
            run(follower)
        self._stages[name] = _Stage(reading, watch, Measured(watch.seconds(), counter.work))
        return result

    def decomposition(self, run: Run, layers: Mapping[str, Any]) -> adapt.Plan:
        """Its kernels run on threads that no counter sees, so its work comes from the layers' shapes."""
        if self._device.type == "cuda":
            run(None)
        plan, reading, watch = self._timed(run)
        work = {name: counting.of_decomposition(*layers[name].shape) for name in plan.scores}
        for name in work:  # the backend is picked once for all
            watch.routes[name] = watch.routes[ROOT] | watch.routes[name]
        self._stages[DECOMPOSE] = _Stage(reading, watch, Measured(watch.seconds(), work))
        return plan

    def _timed(self, run: Run) -> tuple[Any, Reading, Stopwatch]:
        with measure(self._device) as first:
            result = run(None)
        clocks, watches = [first.seconds], list[Stopwatch]()
        for _ in range(min(math.ceil(_ENOUGH_SECONDS / first.seconds), _MOST_RUNS)):
            del result  # statistics can be as large as the model
            # Measuring memory has returned the free pages to the system, which shows in a short stage's time.
            if first.seconds < _ENOUGH_SECONDS:
                with measure(self._device, memory=False) as reading:
                    run(None)
                clocks.append(reading.seconds)
            watches.append(watch := Stopwatch(self._device))
            with (follower := Follower(self._model, watch.switch)).following(), watch.running():
                result = run(follower)
        return result, Reading(min(clocks), first.peak_bytes), min(watches, key=lambda watch: watch.total)

    def record(self, stats: adapt.Statistics | None, plan: adapt.Plan | None, rank: int) -> dict[str, Any]:
        kinds = {name or ROOT: type(module).__name__ for name, module in self._model.named_modules()}
        timed = {name: None for stage in self._stages.values() for name in stage.measured.seconds}
        layers = [self._layer(name, kinds.get(name, "")) for name in kinds | timed if name in timed]
        dtypes = {dtype for s in self._stages.values() for w in s.measured.work.values() for n, dtype, _ in w.ops if n}
        rates = {
            str(d).removeprefix("torch."): ceiling.flops_per_second(self._device, d) for d in sorted(dtypes, key=str)
        }
        measured, chosen = {name: stage.measured for name, stage in self._stages.items()}, plan.selected if plan else []
        return {
            "kind": "profile",
            "model": type(self._model).__name__,
            "machine": machine_name(self._device),
            "environment": describe(self._device),
            "limits": {
                "flops_per_second": rates,
                "bytes_per_second": ceiling.bytes_per_second(self._device),
                "cached_bytes_per_second": ceiling.bytes_per_second(self._device, cached=True),
            },
            "calibration": stats and {"layers": len(stats.layers), "images": stats.images, "bytes": stats.nbytes},
            "rank": rank if plan else None,
            "chosen": chosen,
            "stages": [self._stage(name, layers) for name in self._stages],
            "layers": layers,
            "bottleneck": bottleneck(layers),
            "advice": advise(measured, chosen, self._device),
            "timeline": {name: [list(span) for span in stage.watch.spans()] for name, stage in self._stages.items()},
        }

    def _stage(self, name: str, layers: list[dict[str, Any]]) -> dict[str, Any]:
        whole, reading = (
            _together([layer["stages"][name] for layer in layers if name in layer["stages"]]),
            self._stages[name].reading,
        )
        return {
            "name": name,
            **whole,
            "seconds": reading.seconds,
            "layer_seconds": whole["seconds"],
            "peak_bytes": reading.peak_bytes,
        }

    def _layer(self, name: str, kind: str) -> dict[str, Any]:
        stages = {}
        for label, stage in self._stages.items():
            if (seconds := stage.measured.seconds.get(name)) is not None:
                work, routes = stage.measured.work.get(name) or counting.Work(), stage.watch.routes.get(name, {})
                stages[label] = {
                    "seconds": seconds,
                    "share_of_limit": min(work.least_seconds(self._device) / seconds, 1.0) if seconds else 0.0,
                    "route": ", ".join(f"{op} {backend}" for op, backend in routes.items()) or "PyTorch",
                    "memory_bytes": work.allocated,
                    "flops": work.flops,
                    "bytes_moved": work.moved,
                }
        return {"name": name, "type": kind, **_together(list(stages.values())), "stages": stages}


def _together(parts: list[dict[str, Any]]) -> dict[str, float]:
    seconds = sum(part["seconds"] for part in parts)
    least = sum(part["seconds"] * part["share_of_limit"] for part in parts)
    return {"seconds": seconds, "share_of_limit": min(least / seconds, 1.0) if seconds else 0.0}
