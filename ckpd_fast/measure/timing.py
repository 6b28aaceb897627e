"""Timing for a fair race: every contender is warmed up, then all take turns, so that a drift hits them alike."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpd_fast.measure.meter import measure
from ckpd_fast.runtime import synchronize

# A sample repeats a short call for this long, so that the clock and the synchronisation do not count.
_SAMPLE_SECONDS = 0.05
# A library's idle threads spin for about this long, and would take cores from the next contender.
_CPU_REST_SECONDS = 0.15
# Measuring memory first returns the free pages to the system. Only a call this long does not feel getting them back.
_LONG_SECONDS = 10.0
_FLUSH_BYTES = 256 << 20  # several times any GPU's L2 cache
_MOST_FLUSHED_CALLS = 50


@dataclass
class Contender:
    """One side of a race.

    On a GPU, `samples` time each short call by device events, after the L2 cache was flushed. The host queues the call
    during the flush, which hides some of its own cost. `loop_samples` time the calls back to back, and hide none.
    """

    run: Callable[[], Any]
    device: torch.device
    warm_up: Callable[[], Any] | None = None
    """For a long call: less of the same work."""
    samples: list[float] = field(default_factory=list)
    loop_samples: list[float] = field(default_factory=list)
    _latest: float = _LONG_SECONDS
    _peak_bytes: int | None = None

    def start(self) -> Any:
        """The untimed first call, and its result."""
        return (self.warm_up or self.run)()

    def sample(self) -> None:
        """Long calls are timed singly. A short one's first turn gives its memory, and how often to repeat it."""
        if self.device.type == "cpu":
            time.sleep(_CPU_REST_SECONDS)
        if self._latest >= _LONG_SECONDS:
            with measure(self.device) as reading:
                self.run()
            self._latest, self._peak_bytes = reading.seconds, reading.peak_bytes
            if reading.seconds >= _LONG_SECONDS:
                self.samples.append(reading.seconds)
                return
        repeats = math.ceil(_SAMPLE_SECONDS / self._latest)
        if self.device.type == "cpu":
            if self._latest < 1:
                self.run()  # wakes the threads, and refills the caches
            self.samples.append(self._in_a_loop(repeats))
            return
        self.samples.append(self._flushed(min(repeats, _MOST_FLUSHED_CALLS)))
        if repeats > 1:
            self.loop_samples.append(self._in_a_loop(repeats))

    def _in_a_loop(self, repeats: int) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            self.run()
        synchronize(self.device)
        return (time.perf_counter() - start) / repeats

    def _flushed(self, repeats: int) -> float:
        filler = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=self.device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        stream = torch.cuda.current_stream(self.device)
        for start, end in events:
            filler.zero_()
            start.record(stream)
            self.run()
            end.record(stream)
        synchronize(self.device)
        return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3

    def record(self) -> dict[str, Any]:
        return {
            "seconds": statistics.median(self.samples),
            "min_seconds": min(self.samples),
            "max_seconds": max(self.samples),
            "rounds": len(self.samples),
            "peak_bytes": self._peak_bytes,
        } | ({"loop_seconds": statistics.median(self.loop_samples)} if self.loop_samples else {})


def race(contenders: Collection[Contender], rounds: int, budget: float = 0.0) -> None:
    """Let started contenders take turns for `rounds` rounds, and for up to 30 until `budget` seconds have passed."""
    start = time.perf_counter()
    for done in range(1, max(rounds, 30) + 1):
        for contender in contenders:
            contender.sample()
        if done >= rounds and time.perf_counter() - start >= budget:
            return


def milliseconds(record: Mapping[str, Any]) -> str:
    """The median, with the least and the most."""
    values = (1e3 * record[key] for key in ("seconds", "min_seconds", "max_seconds"))
    return "{} ({} to {})".format(*(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values))
