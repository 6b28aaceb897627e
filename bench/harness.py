"""Check a result, then time it side by side with its peers.

A suite is a file `bench/test_NAME.py`. It uses the fixtures `device`, `quick`, `compare` and `figure`:

    from bench.harness import Peer

    @pytest.mark.parametrize("width", [768, 3072])
    def test_covariance(compare, device, quick, width):
        x = torch.randn(2000 if quick else 12000, width, device=device)
        compare(
            f"width {width}, fp32",                     # the row's name on the page; say the shape that ran
            ours=lambda: our_covariance(x),
            error=lambda cov: relative_error(cov, exact),   # of what `ours` returned; no timing unless it passes
            tolerance=1e-5,
            peers={
                "addmm": Peer(lambda: x.T @ x, target="covariance"),    # a key of bench/targets.py
                "slow loop": Peer(loop, warm_up=short_loop),            # a call of minutes may warm up on less
                "mamba-ssm": "not installed",                           # a string says why a peer is absent
            },
            flops=2 * len(x) * width**2,                # or bytes_moved=...; gives the share of the ceiling
        )

    def test_size(figure):
        figure("Statistics of ViT-B", 231.5, "MB", target="statistics MB")     # any number that is not a race

`compare` may be called once a test, and returns the stored record (`record["ours"]["seconds"]`); `figure` may be
called any number of times. `ours` may be a `Peer` too, for `warm_up`. `also` names other calls of ours to set against
the same peers, each with its own target. Where several peers name one target, the fastest counts.
Name a target only where the workload is the target's own.

`ckpd_fast/measure/timing.py` has the method. A peer that raises is recorded as absent, with a warning.

    pytest bench [--quick] [--device cpu|cuda] [--store DIR]
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from bench import ceiling
from bench.targets import TARGETS
from ckpd_fast.measure import timing
from ckpd_fast.measure.timing import Contender
from ckpd_fast.ops.backends import recording
from ckpd_fast.runtime import has_fast_bf16

_LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Peer:
    run: Callable[[], Any]
    target: str | None = None
    warm_up: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if self.target is not None and self.target not in TARGETS:
            raise ValueError(f"target: {self.target!r} is not one of {', '.join(TARGETS)}")


def race(
    benchmark: Any,
    device: torch.device,
    budget: float,
    case: str,
    *,
    ours: Callable[[], Any] | Peer,
    error: Callable[[Any], float],
    tolerance: float,
    peers: Mapping[str, Peer | str],
    also: Mapping[str, Peer] | None = None,
    flops: float | None = None,
    dtype: torch.dtype = torch.float32,
    bytes_moved: float | None = None,
) -> dict[str, Any]:
    """What the `compare` fixture calls. The rounds take about `budget` seconds; `flops` are counted in `dtype`."""
    if dtype == torch.bfloat16 and not has_fast_bf16(device):
        pytest.skip("this device emulates bf16, so a ratio would only show who avoids the emulation")
    ours, also = ours if isinstance(ours, Peer) else Peer(ours), also or {}
    we, errors = [Contender(call.run, device, call.warm_up) for call in (ours, *also.values())], []
    for contender in we:
        with recording() as choices:
            result = contender.start()
        errors.append(float(error(result)))
        del result
        if not errors[-1] <= tolerance:
            raise AssertionError(f"{case}: error {errors[-1]:.3g} is above {tolerance:.3g}, so nothing was timed")

    rivals, absent = _start(peers, device)
    benchmark.pedantic(timing.race, ([*we, *rivals.values()], _LEAST_ROUNDS, budget))
    if benchmark.stats is not None:
        # pytest-benchmark clocked the whole race; its table and its --benchmark-compare should show our own time.
        benchmark.stats.stats.data[:] = we[0].samples
    record = {
        "case": case,
        "error": max(errors),
        "backends": {op: choice.backend for op, choice in choices.items()},
        "ours": we[0].record(),
        "also": {name: c.record() | {"target": also[name].target} for name, c in zip(also, we[1:], strict=True)},
        "peers": {name: rival.record() | {"target": peers[name].target} for name, rival in rivals.items()},
        "absent": absent,
    }
    record["ceiling"] = _share(record["ours"]["seconds"], device, flops, dtype, bytes_moved)
    benchmark.extra_info.update(record)
    return record


def _start(peers: Mapping[str, Peer | str], device: torch.device) -> tuple[dict[str, Contender], dict[str, str]]:
    rivals, absent = {}, {}
    for name, peer in peers.items():
        if isinstance(peer, str):
            absent[name] = peer
            continue
        rival = Contender(peer.run, device, peer.warm_up)
        try:
            rival.start()
        except Exception as failure:  # Out of memory, say: the other results are still worth having.
            absent[name] = f"{type(failure).__name__}: {failure}".splitlines()[0]
            warnings.warn(f"peer {name} failed: {absent[name]}", stacklevel=1)
        else:
            rivals[name] = rival
    return rivals, absent


def _share(
    seconds: float, device: torch.device, flops: float | None, dtype: torch.dtype, bytes_moved: float | None
) -> dict[str, Any] | None:
    """The share of whichever ceiling bounds the case."""
    bounds = []
    if flops is not None:
        bounds.append(("matmul", flops, ceiling.flops_per_second(device, dtype)))
    if bytes_moved is not None:
        bounds.append(("bandwidth", bytes_moved, ceiling.bytes_per_second(device)))
    shares = [{"kind": kind, "per_second": peak, "share": work / seconds / peak} for kind, work, peak in bounds]
    return max(shares, key=lambda bound: bound["share"], default=None)
