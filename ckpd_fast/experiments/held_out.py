"""A benchmark's scoring images, decoded once and scored after every session."""

from ckpd_fast.data.benchmark import Benchmark
from ckpd_fast.data.pixels import decode_all
from ckpd_fast.data.splits import by_class
from ckpd_fast.events import Reporter
from ckpd_fast.inference import scoring
from ckpd_fast.state import State
from ckpd_fast.training.adaptation import first_stage


class HeldOut:
    def __init__(self, benchmark: Benchmark, state: State, reporter: Reporter) -> None:
        classes = [name for session in benchmark.sessions for name in by_class(session)]
        samples = [sample for session in benchmark.held_out for sample in session]
        backbone = state.classifier.backbone
        start = first_stage(backbone, state.config.adapt) if len(benchmark.sessions) > 1 else 0
        budget = state.config.runtime.cache_mb << 20
        self._images = decode_all(samples, classes, backbone.preprocess, budget, reporter)
        self.digest = self._images.digest
        self._cache = scoring.StageCache(budget, len(samples), start if start < backbone.stages else 0)

    def evaluate(self, state: State, reporter: Reporter) -> scoring.Evaluation:
        """Score the images of all classes seen. Call it after each session, in order."""
        if state.history[-1]["changed_backbone"]:
            self._cache.outdate(state.history[-1]["frozen_stages"])
        truth = self._images.labels[self._images.labels < len(state.classes)]
        return scoring.evaluate(state, self._images.pixels.__getitem__, truth, reporter, self._cache)
