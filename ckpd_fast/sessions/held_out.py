"""A benchmark's scoring images, decoded once and scored after every session."""

import torch
from torch import Tensor

from ckpd_fast.data.benchmark import Benchmark
from ckpd_fast.data.splits import by_class
from ckpd_fast.sessions import scoring, world
from ckpd_fast.sessions.events import Reporter
from ckpd_fast.sessions.images import decode_all, preprocessing
from ckpd_fast.sessions.state import State


class HeldOut:
    def __init__(self, benchmark: Benchmark, state: State, reporter: Reporter) -> None:
        runtime = state.config.runtime
        classes = [name for session in benchmark.sessions for name in by_class(session)]
        samples = [sample for session in benchmark.held_out for sample in session]
        self._budget = runtime.cache_mb << 20
        self._images = decode_all(samples, classes, preprocessing(state.classifier.backbone), self._budget, reporter)
        self._chunk = runtime.micro_batch
        # Summaries by the bounds of their chunk. They hold until a session changes the backbone.
        self._summaries: dict[tuple[int, int], Tensor] = {}

    def evaluate(self, state: State, reporter: Reporter) -> scoring.Evaluation:
        """Score the images of all classes seen. Call it after each session, in order."""
        if state.history[-1]["changed_backbone"]:
            self._summaries.clear()
        truth = self._images.labels[self._images.labels < len(state.classes)]
        predicted = torch.zeros_like(truth, device=state.device)
        for chunk in reporter.track("evaluate", world.my_chunks(len(truth), self._chunk)):
            summaries = self._summaries.get((chunk.start, chunk.stop))
            if summaries is None:
                summaries = scoring.summarise(state, self._images.pixels[chunk])
                if (len(self._summaries) + 1) * self._chunk * summaries[0].nbytes <= self._budget:
                    self._summaries[chunk.start, chunk.stop] = summaries
            predicted[chunk] = scoring.score(state, summaries).argmax(1)
        return scoring.tally(truth, world.add_up(predicted), state.classes, state.classifier.head.base_classes)
