"""Calibration and decomposition of ViT-B/16 at rank 128, with adapters in one layer of eight."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import adapt
from ckpd_fast.measure.suite.peers import Corda
from ckpd_fast.measure.suite.race import Bench, Case, Peer, named
from ckpd_fast.measure.suite.vit import stand_in, textures
from ckpd_fast.runtime import autocast

RANK = 128


def cases(bench: Bench) -> Iterator[Case]:
    """Every block is the same work, so a CPU takes two of the twelve."""
    blocks, images = (12, 60) if bench.on_gpu else (1, 6) if bench.quick else (2, 60)
    work = cache(lambda: Work(stand_in(blocks, bench.device), textures(images).to(bench.device), real=False))
    yield lambda: against_svds(bench, work())
    yield lambda: against_peft(bench, work(), torch.float32)
    yield lambda: against_forward(bench, work())


class Work:
    """A model with its images, and what the paper's equations give for them."""

    def __init__(self, model: nn.Module, images: Tensor, real: bool) -> None:
        self.model, self.images, self.real = model, images, real
        self.weights = {name: m.weight for name, m in model.named_modules() if isinstance(m, nn.Linear)}
        self.layers, self.batches = list(self.weights), images.split(60 if images.is_cuda else 12)
        self.top_k = max(1, len(self.layers) // 8)
        self.label = f"{len(self.layers)} layers, {len(images)} images, {'real' if real else 'random'} weights"

    @cached_property
    def stats(self) -> adapt.Statistics:
        return self.calibrate()

    def calibrate(self, precision: str = "fp32") -> adapt.Statistics:
        with autocast(precision, self.images.device):
            return adapt.calibrate(self.model, self.batches)

    def forward(self) -> None:
        for batch in self.batches:
            self.model(batch)

    @cached_property
    def exact(self) -> dict[str, tuple[Tensor, float, Tensor]]:
        """Each layer's BA, ASR and two vectors beside the cut, in float64 from C on."""
        sums = dict[str, Tensor]()

        def add(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
            rows = inputs[0].flatten(0, 1).double()
            sums[name] = rows.T @ rows + sums.get(name, 0)

        hooks = [self.model.get_submodule(name).register_forward_pre_hook(partial(add, name)) for name in self.layers]
        self.forward()
        for hook in hooks:
            hook.remove()
        exact = {}
        for name, weight in self.weights.items():
            damped = sums.pop(name)
            damped.diagonal().add_(0.01 * damped.diagonal().mean())
            u, s, vh = torch.linalg.svd(weight.double() @ damped, full_matrices=False)
            a = torch.cholesky_solve(vh[-RANK:].T, torch.linalg.cholesky(damped)).T
            cut = u[:, -RANK - 1 : -RANK + 1].float()
            exact[name] = (u[:, -RANK:] * s[-RANK:] @ a).float(), float(s[-RANK] / s[-1]), cut
        return exact

    def worst_error(self, plan: adapt.Plan, whole: bool = False) -> float:
        """The largest relative error of BA. Real weights are always judged on the whole of it.

        Random ones can all but tie at the cut, and then the fp32 sums' last bits mix the two components beside it.
        Those two are left out unless `whole`.
        """
        errors = []
        for name, (b, a) in plan.factors.items():
            exact, _, cut = self.exact[name]
            difference = b @ a - exact
            if not (whole or self.real):
                difference -= cut @ (cut.T @ difference)
            errors.append(float(difference.norm() / exact.norm()))
        return max(errors)


def against_svds(bench: Bench, work: Work) -> None:
    """The loop is handed each W Ĉ, which our time includes forming."""
    sites = (adapt.Site(name, weight, work.stats, 0.01, torch.Generator()) for name, weight in work.weights.items())
    matrices = [site.weighted().float().contiguous() for site in sites]

    def loop(driver: str | None = None, count: int | None = None) -> None:
        for matrix in matrices[:count]:
            # gesvda takes tall matrices only, and the others are faster on them.
            torch.linalg.svd(matrix if len(matrix) >= matrix.shape[1] else matrix.T, full_matrices=False, driver=driver)

    decompose = partial(adapt.decompose, work.model, work.stats, RANK)
    drivers = {"loop of fp32 svd": None} | ({"loop of gesvda": "gesvda"} if bench.on_gpu else {})
    record = bench.compare(
        f"Decomposition: {work.label}",
        ours=partial(decompose, work.top_k),
        also={"ours, vectors for every layer": Peer(partial(decompose, None), "decomposition equal work")},
        error=work.worst_error,
        tolerance=5e-3,
        peers={
            name: Peer(partial(loop, driver), "decomposition loop", partial(loop, driver, 4))
            for name, driver in drivers.items()
        },
    )
    if bench.on_gpu:
        bench.figure("Decomposition alone", record["ours"]["seconds"] * 1e3, "ms", "decomposition ms")


def against_forward(bench: Bench, work: Work) -> None:
    bench.compare(
        f"Calibration, fp32: {work.label}",
        ours=work.calibrate,
        error=lambda stats: work.worst_error(adapt.decompose(work.model, stats, RANK, work.top_k)),
        tolerance=5e-3,
        peers={"forward": Peer(work.forward, "replay")},
    )


def against_peft(
    bench: Bench,
    work: Work,
    dtype: torch.dtype,
    also: dict[str, Peer] | None = None,
    error: Callable[[Any], float] | None = None,
) -> None:
    """PEFT finds every layer's vectors. We need only those of the chosen layers, so the equal work is timed as well."""
    precision, exact = named(dtype), dtype == torch.float32

    def ours(top_k: int | None) -> adapt.Plan:
        return adapt.decompose(work.model, work.calibrate(precision), RANK, top_k)

    def theirs(layers: list[str], images: Tensor) -> Callable[[], None]:
        corda = Corda(work.model, layers, RANK)
        # As for us, only the model runs under autocast.
        corda.model.forward = autocast(precision, bench.device)(corda.model.forward)
        return partial(corda.preprocess, images)

    def rounded_error(plan: adapt.Plan) -> float:
        """Without a gap in the spectrum, as in random weights, rounding alone decides which components come last."""
        best = plan.selected[: work.top_k]
        if any(abs(plan.scores[name] / work.exact[name][1] - 1) > 0.01 for name in best):
            return torch.inf
        return work.worst_error(replace(plan, factors={name: plan.factors[name] for name in best})) if work.real else 0

    peer: Peer | str = "not installed"
    if find_spec("peft"):
        # One block has every shape.
        warm_up = theirs(work.layers[:4], work.images[:2])
        peer = Peer(theirs(work.layers, work.images), "replay+decomposition" + " bf16" * (not exact), warm_up)
    bench.compare(
        f"Calibration and decomposition, {precision}: {work.label}",
        ours=partial(ours, work.top_k),
        also={"ours, vectors for every layer": Peer(partial(ours, None), "equal work" if exact else None)}
        | (also or {}),
        error=error or (work.worst_error if exact else rounded_error),
        tolerance=5e-3 if exact else 3e-2,
        peers={"PEFT preprocess_corda": peer},
        dtype=dtype,
    )
