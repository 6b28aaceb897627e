"""The time of each layer, and the backends that it took."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ckpd_fast.measure.following import ROOT
from ckpd_fast.ops import spans
from ckpd_fast.ops.backends import recording
from ckpd_fast.runtime import synchronize


class Span(NamedTuple):
    layer: str
    start: float
    """Seconds from the start of its stage."""
    seconds: float
    lane: int = 0
    """Layers that run side by side have lanes of their own."""


class Stopwatch:
    """On a GPU it reads the device's clock, by events, so it never makes the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._owner = device, ROOT
        self._marks: list[tuple[str, Any]] = []
        self._batches: list[tuple[Sequence[str], Any, Any, int]] = []
        self._lanes: dict[int, int] = {}
        self.routes: dict[str, dict[str, str]] = defaultdict(dict)
        """By layer and op, the backend."""

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self._device))
        return event

    def _since_start(self, moment: Any) -> float:
        start = self._marks[0][1]
        return start.elapsed_time(moment) / 1e3 if self._device.type == "cuda" else moment - start

    @contextmanager
    def running(self) -> Iterator[None]:
        synchronize(self._device)
        spans.LISTENERS.append(listener := self._batch)
        try:
            with recording() as self._choices:
                self._marks.append((ROOT, self._now()))
                yield
                self.switch("")
        finally:
            spans.LISTENERS.remove(listener)
        synchronize(self._device)

    @property
    def total(self) -> float:
        return self._since_start(self._marks[-1][1])

    def switch(self, layer: str) -> None:
        if layer != self._owner:
            self._marks.append((layer, self._now()))
            if self._choices:
                self.routes[self._owner] |= {op: choice.backend for op, choice in self._choices.items()}
                self._choices.clear()
            self._owner = layer

    @contextmanager
    def _batch(self, layers: Sequence[str]) -> Iterator[None]:
        start, lane = self._now(), self._lanes.setdefault(threading.get_ident(), len(self._lanes))
        with recording() as choices:
            yield
        self._batches.append((layers, start, self._now(), lane))
        for layer in layers:
            self.routes[layer] |= {op: choice.backend for op, choice in choices.items()}

    def spans(self) -> list[Span]:
        """The layers of a batch are shown one after the other, in equal parts of its time."""
        if not self._batches:
            marks = [(layer, self._since_start(moment)) for layer, moment in self._marks]
            return [Span(layer, start, end - start) for (layer, start), (_, end) in pairwise(marks)]
        found = []
        for layers, first, last, lane in self._batches:
            start = self._since_start(first)
            each = (self._since_start(last) - start) / len(layers)
            found += [Span(layer, start + index * each, each, lane) for index, layer in enumerate(layers)]
        return found

    def seconds(self) -> dict[str, float]:
        """By layer. Layers that run side by side share each moment, so that the times add up to the clock's."""
        changes = [
            change for s in self.spans() for change in ((s.start, 1, s.layer), (s.start + s.seconds, -1, s.layer))
        ]
        totals, active, before = defaultdict[str, float](float), Counter[str](), 0.0
        for moment, step, layer in [*sorted(changes), (self.total, 0, ROOT)]:
            running = list(active.elements()) or [ROOT]
            for each in running:
                totals[each] += max(moment - before, 0) / len(running)
            active[layer] += step
            if not active[layer]:
                del active[layer]
            before = moment
        return dict(totals)
