"""Replay and decomposition of ViT-B/16: 48 layers, 60 images, r = 128, K = 6.

On a CPU the full form uses the real weights and checks every layer. The quick form, and a GPU, which may have no
network, use random weights; the quick form on a CPU takes two blocks and six images.
"""

import importlib.util
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import ckpd_fast as ckpd
from bench.harness import Peer
from bench.peers import Corda
from bench.workloads import photographs, vit_b
from ckpd_fast.adapt import Site
from ckpd_fast.experiments.meter import measure, synchronize
from ckpd_fast.experiments.profiling import of_shapes
from ckpd_fast.ops.gemm import FastLinears
from ckpd_fast.runtime import autocast, has_fast_bf16

RANK, TOP_K = 128, 6


@pytest.fixture(scope="module")
def work(device, quick):
    small, real = quick and device.type == "cpu", not quick and device.type == "cpu"
    torch.manual_seed(0)
    model, images = vit_b(pretrained=real).to(device), photographs(6 if small else 60).to(device)
    model.blocks = model.blocks[: 2 if small else 12]
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    batches = images.split(60 if device.type == "cuda" else 4)
    return SimpleNamespace(
        model=model,
        real=real,
        images=images,
        batches=batches,
        layers=layers,
        label=f"{len(layers)} layers, {len(images)} images, {'real' if real else 'random'} weights",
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
    with FastLinears():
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


def replay(work, precision="fp32", repeat=1):
    with autocast(precision, work.images.device):
        return ckpd.calibrate(work.model, work.batches * repeat)


@pytest.fixture(scope="module")
def stats(work):
    return replay(work)


def test_exactness_and_size(figure, work, stats):
    plan = ckpd.decompose(work.model, stats, RANK, None)
    error, asr_error = worst_error(work, plan), max(abs(plan.scores[n] / work.exact[n][1] - 1) for n in work.layers)
    figure(f"Largest relative error of BA ({work.label})", worst_error(work, plan, whole=True), "")
    figure("Largest relative error of ASR", asr_error, "")
    figure("Size of the statistics", stats.nbytes / 1e6, "MB", work.target("statistics MB"))
    assert error < 5e-3 and asr_error < 0.01


def test_against_peft(compare, figure, device, work, stats):
    """PEFT takes minutes, so its one run is the peer of three cases."""
    seconds = {}

    def clocked(decompose):
        def run(*arguments):
            synchronize(device)
            start = time.perf_counter()
            decompose(*arguments)
            synchronize(device)
            seconds["PEFT"] = time.perf_counter() - start

        return run

    peer = "not installed"
    if importlib.util.find_spec("peft"):
        corda = Corda(work.model, work.layers, RANK)
        peer = Peer(lambda: corda.preprocess(work.images, clocked), work.target("replay+decomposition"), once=True)
    record = compare(
        f"Replay and decomposition, fp32: {work.label}",
        ours=lambda: ckpd.decompose(work.model, replay(work), RANK, TOP_K),
        error=partial(worst_error, work),
        tolerance=5e-3,
        peers={"PEFT preprocess_corda": peer},
    )
    if not record["peers"]:
        return
    with measure(device) as reading:
        ckpd.decompose(work.model, stats, RANK, TOP_K)
    figure("PEFT's decomposition alone, in that run", seconds["PEFT"], "s")
    figure(
        "Decomposition alone, speed over PEFT's",
        seconds["PEFT"] / reading.seconds,
        "×",
        work.target("decomposition peft"),
    )
    if has_fast_bf16(device):
        plan = ckpd.decompose(work.model, replay(work, "bf16"), RANK, TOP_K)
        error = worst_error(work, plan, whole=True)
        figure("Largest relative error of the chosen layers' BA after a bf16 replay", error, "")
        assert all(plan.scores[name] == pytest.approx(work.exact[name][1], rel=0.01) for name in plan.selected)
        # Random weights have no gap in their spectra, so there rounding alone decides which components come last.
        assert error < 3e-2 or not work.real
        with measure(device) as reading:
            ckpd.decompose(work.model, replay(work, "bf16"), RANK, TOP_K)
        speedup = record["peers"]["PEFT preprocess_corda"]["seconds"] / reading.seconds
        figure(
            "bf16 replay and decomposition, speed over PEFT's run",
            speedup,
            "×",
            work.target("replay+decomposition bf16"),
        )


def test_decomposition(compare, figure, device, work, stats):
    matrices = [
        Site(name, work.model.get_submodule(name).weight, stats, 0.01, torch.Generator()).weighted().float()
        for name in work.layers
    ]

    def loop(driver=None):
        for matrix in matrices:
            # gesvda takes tall matrices only, and the others are faster on them.
            torch.linalg.svd(matrix if len(matrix) >= matrix.shape[1] else matrix.T, full_matrices=False, driver=driver)

    record = compare(
        f"Decomposition: {work.label}",
        ours=lambda: ckpd.decompose(work.model, stats, RANK, TOP_K),
        error=partial(worst_error, work),
        tolerance=5e-3,
        peers={
            "loop of fp32 svd": Peer(loop, work.target("decomposition loop"), once=True),
            "loop of gesvda": Peer(lambda: loop("gesvda")) if device.type == "cuda" else "CUDA only",
        },
    )
    if device.type == "cuda":
        figure("Decomposition alone", record["ours"]["seconds"] * 1e3, "ms", "decomposition ms")


def test_replay(compare, device, work):
    def forward():
        for batch in work.batches:
            work.model(batch)

    def routed_forward():
        with FastLinears():
            forward()

    target = work.target("replay")
    compare(
        f"Replay, fp32: {work.label}",
        ours=lambda: replay(work),
        error=lambda stats: worst_error(work, ckpd.decompose(work.model, stats, RANK, TOP_K)),
        tolerance=5e-3,
        # The replay pass sends linear layers to oneDNN where that is faster, so a bare pass gets to do so too.
        peers={"forward": Peer(forward, target)}
        | ({"forward, on our choice of matmul": Peer(routed_forward, target)} if device.type == "cpu" else {}),
    )


def test_ten_times_the_images(figure, device, work):
    for repeat in (1, 10):
        with measure(device) as reading:
            images = replay(work, "auto", repeat).images
        assert images == repeat * len(work.images)
        figure(f"Replay of {images} images, time", reading.seconds, "s")
        figure(f"Replay of {images} images, peak memory", (reading.peak_bytes or 0) / 1e6, "MB")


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
