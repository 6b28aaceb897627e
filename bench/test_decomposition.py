"""Calibration and decomposition of ViT-B/16: 48 layers, 60 images, r = 128, K = 6.

The full form uses the real weights and checks every layer. With HF_HUB_OFFLINE set, and in the quick form, random
weights with the real spectra stand in. The quick form on a CPU takes two blocks and six images.
"""

import importlib.util
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import ckpd_fast as ckpd
from bench.harness import Peer
from bench.peers import Corda
from bench.workloads import photographs, textures, vit_b
from ckpd_fast.adapt import Site
from ckpd_fast.measure.meter import measure
from ckpd_fast.measure.profiling import of_shapes
from ckpd_fast.runtime import autocast, has_fast_bf16

RANK, TOP_K = 128, 6


@pytest.fixture(scope="module")
def work(device, quick):
    small, real = quick and device.type == "cpu", not (quick or os.environ.get("HF_HUB_OFFLINE"))
    torch.manual_seed(0)
    model = vit_b(real, blocks=2 if small else 12).to(device)
    images = (photographs if real else textures)(6 if small else 60).to(device)
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    batches = images.split(60 if device.type == "cuda" else 12)
    return SimpleNamespace(
        model=model,
        real=real,
        images=images,
        batches=batches,
        layers=layers,
        label=f"{len(layers)} layers, {len(images)} images, {'real' if real else 'stand-in'} weights",
        target=lambda key: None if small else key,
        exact=float64_results(model, layers, batches),
    )


def float64_results(model, layers, batches):
    """Each layer's BA, ASR and two vectors beside the cut, by the paper's equations, in float64 from C on."""
    sums = dict.fromkeys(layers, 0)

    def add(name, _, inputs):
        rows = inputs[0].flatten(0, 1).double()
        sums[name] += rows.T @ rows

    hooks = [model.get_submodule(name).register_forward_pre_hook(partial(add, name)) for name in layers]
    for batch in batches:
        model(batch)
    for hook in hooks:
        hook.remove()
    exact = {}
    for name in layers:
        damped = sums.pop(name)
        damped.diagonal().add_(0.01 * damped.diagonal().mean())
        u, s, vh = torch.linalg.svd(model.get_submodule(name).weight.double() @ damped, full_matrices=False)
        a = torch.cholesky_solve(vh[-RANK:].T, torch.linalg.cholesky(damped)).T
        cut = u[:, -RANK - 1 : -RANK + 1].float()
        exact[name] = (u[:, -RANK:] * s[-RANK:] @ a).float(), float(s[-RANK] / s[-1]), cut
    return exact


def worst_error(work, plan, whole=False):
    """The largest relative error of BA. Real weights are always judged on the whole of it.

    Random ones can all but tie at the cut, and then the fp32 sums' last bits mix the two components beside it. Those
    two are left out unless `whole`.
    """
    errors = []
    for name, (b, a) in plan.factors.items():
        exact, _, cut = work.exact[name]
        difference = b @ a - exact
        if not (whole or work.real):
            difference -= cut @ (cut.T @ difference)
        errors.append(float(difference.norm() / exact.norm()))
    return max(errors)


def calibrate(work, precision="fp32", repeat=1):
    with autocast(precision, work.images.device):
        return ckpd.calibrate(work.model, work.batches * repeat)


class Rounded(NamedTuple):
    plan: ckpd.Plan


def in_int8(work):
    """From the plain model, and back to it. One image gives the scales, and small batches stay in the cache."""
    ckpd.quantize(work.model, ckpd.calibrate(work.model, [work.images[:1]]))
    try:
        return Rounded(ckpd.decompose(work.model, ckpd.calibrate(work.model, work.images.split(4)), RANK, TOP_K))
    finally:
        ckpd.dequantize(work.model)


@pytest.fixture(scope="module")
def stats(work):
    return calibrate(work)


def test_exactness_and_size(figure, work, stats):
    plan = ckpd.decompose(work.model, stats, RANK, None)
    error, asr_error = worst_error(work, plan), max(abs(plan.scores[n] / work.exact[n][1] - 1) for n in work.layers)
    figure(f"Largest relative error of BA ({work.label})", worst_error(work, plan, whole=True), "")
    figure("Largest relative error of ASR", asr_error, "")
    figure("Size of the statistics", stats.nbytes / 1e6, "MB", work.target("statistics MB"))
    assert error < 5e-3 and asr_error < 0.01


def test_decomposition(compare, figure, device, work, stats):
    """The loop is handed each W Ĉ, which our time includes forming."""
    matrices = [
        Site(name, work.model.get_submodule(name).weight, stats, 0.01, torch.Generator())
        .weighted()
        .float()
        .contiguous()
        for name in work.layers
    ]

    def loop(driver=None, count=None):
        for matrix in matrices[:count]:
            # gesvda takes tall matrices only, and the others are faster on them.
            torch.linalg.svd(matrix if len(matrix) >= matrix.shape[1] else matrix.T, full_matrices=False, driver=driver)

    record = compare(
        f"Decomposition: {work.label}",
        ours=lambda: ckpd.decompose(work.model, stats, RANK, TOP_K),
        also={
            "ours, vectors for every layer": Peer(
                lambda: ckpd.decompose(work.model, stats, RANK, None), work.target("decomposition equal work")
            )
        },
        error=partial(worst_error, work),
        tolerance=5e-3,
        peers={
            "loop of fp32 svd": Peer(loop, work.target("decomposition loop"), partial(loop, count=4)),
            "loop of gesvda": Peer(lambda: loop("gesvda")) if device.type == "cuda" else "CUDA only",
        },
    )
    if device.type == "cuda":
        figure("Decomposition alone", record["ours"]["seconds"] * 1e3, "ms", "decomposition ms")


def test_calibration(compare, device, work):
    def forward():
        for batch in work.batches:
            work.model(batch)

    compare(
        f"Calibration, fp32: {work.label}",
        ours=lambda: calibrate(work),
        error=lambda stats: worst_error(work, ckpd.decompose(work.model, stats, RANK, TOP_K)),
        tolerance=5e-3,
        peers={"forward": Peer(forward, work.target("replay"))},
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_against_peft(compare, figure, device, work, precision):
    """PEFT finds every layer's vectors. We need those of six, so the equal work is timed as well."""
    if precision == "bf16" and not has_fast_bf16(device):
        pytest.skip("no bf16 in this device's hardware")

    def ours(top_k):
        return lambda: ckpd.decompose(work.model, calibrate(work, precision), RANK, top_k)

    def theirs(layers, images):
        corda = Corda(work.model, layers, RANK)
        # As for us, only the model runs under autocast.
        corda.model.forward = autocast(precision, device)(corda.model.forward)
        return partial(corda.preprocess, images)

    def fp32_error(result):
        if not isinstance(result, Rounded):
            return worst_error(work, result)
        # BA has no bound in int8. It is reported, and the choice of layers is what must hold.
        figure("Largest relative error of BA after calibration in int8", worst_error(work, result.plan, whole=True), "")
        best = sorted(work.layers, key=lambda name: work.exact[name][1])[:TOP_K]
        return 0 if set(result.plan.selected) == set(best) else 1

    def bf16_error(plan):
        """Without a gap in the spectrum, as in random weights, rounding alone decides which components come last."""
        best = plan.selected[:TOP_K]
        assert all(plan.scores[name] == pytest.approx(work.exact[name][1], rel=0.01) for name in best)
        return worst_error(work, replace(plan, factors={name: plan.factors[name] for name in best})) if work.real else 0

    peer, target = "not installed", "replay+decomposition" + " bf16" * (precision == "bf16")
    if importlib.util.find_spec("peft"):
        # One block has every shape.
        peer = Peer(theirs(work.layers, work.images), work.target(target), theirs(work.layers[:4], work.images[:2]))
    also = {
        "ours, vectors for every layer": Peer(ours(None), work.target("equal work") if precision == "fp32" else None)
    }
    if precision == "fp32" and device.type == "cpu":
        also["ours, calibrating in int8"] = Peer(partial(in_int8, work), work.target("replay+decomposition int8"))
    compare(
        f"Calibration and decomposition, {precision}: {work.label}",
        ours=ours(TOP_K),
        also=also,
        error=fp32_error if precision == "fp32" else bf16_error,
        tolerance=5e-3 if precision == "fp32" else 3e-2,
        peers={"PEFT preprocess_corda": peer},
    )


def test_ten_times_the_images(figure, device, work):
    for repeat in (1, 10):
        with measure(device) as reading:
            images = calibrate(work, "auto", repeat).images
        assert images == repeat * len(work.images)
        figure(f"Calibration of {images} images, time", reading.seconds, "s")
        figure(f"Calibration of {images} images, peak memory", (reading.peak_bytes or 0) / 1e6, "MB")


@pytest.mark.parametrize(
    ("name", "shapes", "repeat"),
    [
        ("ViT-L, 4 blocks", ["3072x1024", "1024x1024", "4096x1024", "1024x4096"], 4),
        ("ViT-H, 4 blocks", ["3840x1280", "1280x1280", "5120x1280", "1280x5120"], 4),
        ("4096×11008 and 11008×4096", ["4096x11008", "11008x4096"], 1),
    ],
)
def test_larger_layers(figure, device, quick, name, shapes, repeat):
    if quick:
        pytest.skip("left out of the quick form")
    layers = of_shapes(shapes, repeat, images=8, tokens=257)
    model = layers.model.to(device)
    stats = ckpd.calibrate(model, [layers.inputs])
    with measure(device) as reading:
        plan = ckpd.decompose(model, stats, RANK, 1, memory_budget=1 << 30)
    ((chosen, (b, a)),) = plan.factors.items()
    # BA is the projection of W on the columns of B, so the rest of W has no part in them.
    weight = model.get_submodule(chosen).weight
    assert (b.T @ (weight - b @ a)).norm() < 1e-3 * (b.T @ weight).norm()
    figure(f"Decomposition under a 1 GiB budget, {name}: time", reading.seconds, "s")
    figure(f"Decomposition under a 1 GiB budget, {name}: peak memory", (reading.peak_bytes or 0) / 1e6, "MB")
