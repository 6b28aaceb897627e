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
                "slow loop": Peer(loop, once=True, setup=reset),        # `setup` runs untimed before each call
                "mamba-ssm": "not installed",                           # a string says why a peer is absent
            },
            flops=2 * len(x) * width**2,                # or bytes_moved=...; gives the share of the ceiling
        )

    def test_size(figure):
        figure("Statistics of ViT-B", 231.5, "MB", target="statistics MB")     # any number that is not a race

`compare` may be called once a test, and returns the stored record (`record["ours"]["seconds"]`); `figure` may be
called any number of times. `ours` may be a `Peer` too, for `once` and `setup`. Where several peers name one target,
the fastest counts. Name a target only where the workload is the target's own.

Each contender's first call gives its cold time, and its second, the warm-up, its peak memory. Then all take turns
for some rounds, so that a drift of the machine hits them alike, and the median counts. A contender marked `once`
gets one call for everything. A peer that raises is recorded as absent, with a warning.

    pytest bench [--quick] [--device cpu|cuda] [--store DIR]
"""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from bench import ceiling
from bench.targets import TARGETS
from ckpd_fast.experiments.meter import measure, synchronize
from ckpd_fast.ops.backends import recording

# A sample repeats the call for this long, so that the clock and the synchronisation do not count.
_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Peer:
    run: Callable[[], Any]
    target: str | None = None
    once: bool = False
    setup: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        if self.target is not None and self.target not in TARGETS:
            raise ValueError(f"target: {self.target!r} is not one of {', '.join(TARGETS)}")


@dataclass
class _Contender:
    peer: Peer
    device: torch.device
    cold_seconds: float = 0.0
    warm_seconds: float = 0.0
    peak_bytes: int | None = None
    samples: list[float] = field(default_factory=list)

    def call(self) -> Any:
        if self.peer.setup:
            self.peer.setup()
        with measure(self.device) as reading:
            result = self.peer.run()
        self.cold_seconds = self.cold_seconds or reading.seconds
        self.warm_seconds, self.peak_bytes = reading.seconds, reading.peak_bytes
        return result

    def sample(self) -> None:
        repeats = 1 if self.peer.setup else math.ceil(_SAMPLE_SECONDS / self.warm_seconds)
        if self.peer.setup:
            self.peer.setup()
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            self.peer.run()
        synchronize(self.device)
        self.samples.append((time.perf_counter() - start) / repeats)

    def record(self) -> dict[str, Any]:
        samples = self.samples or [self.cold_seconds]
        return {
            "seconds": statistics.median(samples),
            "min_seconds": min(samples),
            "max_seconds": max(samples),
            "rounds": len(samples),
            "cold_seconds": self.cold_seconds,
            "peak_bytes": self.peak_bytes,
            "target": self.peer.target,
        }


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
    flops: float | None = None,
    dtype: torch.dtype = torch.float32,
    bytes_moved: float | None = None,
) -> dict[str, Any]:
    """What the `compare` fixture calls. The rounds take about `budget` seconds; `flops` are counted in `dtype`."""
    we = _Contender(ours if isinstance(ours, Peer) else Peer(ours), device)
    with recording() as choices:
        result = we.call()
    backends = {op: choice.backend for op, choice in choices.items()}
    measured_error = float(error(result))
    del result
    if not measured_error <= tolerance:
        raise AssertionError(f"{case}: error {measured_error:.3g} is above {tolerance:.3g}, so nothing was timed")

    rivals, absent = _start(peers, device)
    repeated = [contender for contender in (we, *rivals.values()) if not contender.peer.once]
    for contender in repeated:
        contender.call()
    if repeated:
        _take_turns(benchmark, repeated, we, budget)

    record = {
        "case": case,
        "error": measured_error,
        "backends": backends,
        "ours": we.record(),
        "peers": {name: rival.record() for name, rival in rivals.items()},
        "absent": absent,
    }
    record["ceiling"] = _share(record["ours"]["seconds"], device, flops, dtype, bytes_moved)
    benchmark.extra_info.update(record)
    return record


def _start(peers: Mapping[str, Peer | str], device: torch.device) -> tuple[dict[str, _Contender], dict[str, str]]:
    rivals, absent = {}, {}
    for name, peer in peers.items():
        if isinstance(peer, str):
            absent[name] = peer
            continue
        rival = _Contender(peer, device)
        try:
            rival.call()
        except Exception as failure:  # Out of memory, say: the other results are still worth having.
            absent[name] = f"{type(failure).__name__}: {failure}".splitlines()[0]
            warnings.warn(f"peer {name} failed: {absent[name]}", stacklevel=1)
        else:
            rivals[name] = rival
    return rivals, absent


def _take_turns(benchmark: Any, contenders: list[_Contender], we: _Contender, budget: float) -> None:
    round_seconds = sum(max(contender.warm_seconds, _SAMPLE_SECONDS) for contender in contenders)
    rounds = max(2 if round_seconds > budget else 3, min(30, int(budget / round_seconds)))

    def one_round() -> None:
        for contender in contenders:
            contender.sample()

    benchmark.pedantic(one_round, rounds=rounds)
    if benchmark.stats is not None:
        # pytest-benchmark clocked whole rounds; its table and its --benchmark-compare should show our own time.
        benchmark.stats.stats.data[:] = we.samples or [we.cold_seconds]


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
