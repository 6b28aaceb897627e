"""The simulated device's one queue: it counts launches and waits, and records launches for a graph."""

import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)
    """By operator or kernel. An operator counts once, however many kernels a GPU runs for it."""
    waits: Counter = field(default_factory=Counter)
    """Host synchronisations, by the line that caused them."""


class Stream:
    def __init__(self):
        self.watching, self.graph, self.debug_mode = [], None, 0

    def launch(self, name, run):
        """`run` must give its results in the same memory each time."""
        for counts in self.watching:
            counts.launches[name] += 1
        if self.graph:
            self.graph.launches.append(run)
        else:
            run()

    def wait(self, why):
        if self.graph:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")
        if self.debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
        if self.debug_mode or self.watching:
            frames = [f for f in traceback.extract_stack() if "ckpd_fast" in f.filename] or traceback.extract_stack()
            why = f"{why} at {frames[-1].filename}:{frames[-1].lineno}"
        if self.debug_mode:
            warnings.warn(f"called a synchronizing CUDA operation ({why})", stacklevel=1)
        for counts in self.watching:
            counts.waits[why] += 1


stream = Stream()


@contextmanager
def counting():
    stream.watching.append(counts := Counts())
    try:
        yield counts
    finally:
        stream.watching.pop()


class Graph:
    """As a real one, it runs nothing while it captures, and launches with the same addresses and host values."""

    def __init__(self):
        self.launches, self.held = [], []

    def capture_begin(self, *_, **__):
        stream.graph = self

    def capture_end(self):
        stream.graph = None

    def replay(self):
        def run():
            with torch.no_grad():
                for launch in self.launches:
                    launch()

        stream.launch("graph", run)
