"""Timing for a fair race: every contender is warmed up, then all take turns, so that a drift hits them alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpd_fast.measure.meter import measure
from ckpd_fast.runtime import synchronize

# A sample repeats a short call for this long, so that the clock and the synchronisation do not count.
_SAMPLE_SECONDS = 0.05
# A library's idle threads spin for about this long, and would take cores from the next contender.
_CPU_REST_SECONDS = 0.15
_LONG_SECONDS = 1.0


@dataclass
class Contender:
    run: Callable[[], Any]
    device: torch.device
    warm_up: Callable[[], Any] | None = None
    """For a long call: less of the same work."""
    samples: list[float] = field(default_factory=list)
    _latest: float = _LONG_SECONDS
    _peak_bytes: int | None = None

    @property
    def sample_seconds(self) -> float:
        return max(self._latest, _SAMPLE_SECONDS) + self._rest

    @property
    def _rest(self) -> float:
        return _CPU_REST_SECONDS if self.device.type == "cpu" else 0

    def start(self) -> Any:
        """The untimed first call, and its result."""
        return (self.warm_up or self.run)()

    def sample(self) -> None:
        """Long calls are timed singly. A short one's first turn gives its memory, and how often to repeat it."""
        time.sleep(self._rest)
        if self._latest >= _LONG_SECONDS:
            with measure(self.device) as reading:
                self.run()
            self._latest, self._peak_bytes = reading.seconds, reading.peak_bytes
            if reading.seconds >= _LONG_SECONDS:
                self.samples.append(reading.seconds)
                return
        repeats = math.ceil(_SAMPLE_SECONDS / self._latest)
        self.run()  # wakes the threads, and refills the caches
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            self.run()
        synchronize(self.device)
        self.samples.append((time.perf_counter() - start) / repeats)

    def record(self) -> dict[str, Any]:
        return {
            "seconds": statistics.median(self.samples),
            "min_seconds": min(self.samples),
            "max_seconds": max(self.samples),
            "rounds": len(self.samples),
            "peak_bytes": self._peak_bytes,
        }


def milliseconds(record: Mapping[str, Any]) -> str:
    """The median, with the least and the most."""
    values = (1e3 * record[key] for key in ("seconds", "min_seconds", "max_seconds"))
    return "{} ({} to {})".format(*(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values))
