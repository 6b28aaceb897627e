"""Calibration and decomposition of ViT-B/16: 48 layers, 60 images, r = 128, K = 6.

The full form uses the real weights and checks every layer. With HF_HUB_OFFLINE set, and in the quick form, random
weights with the real spectra stand in. The quick form on a CPU takes two blocks and six images.
"""

import os
from functools import partial
from typing import NamedTuple

import pytest
import torch

import ckpd_fast as ckpd
from bench.harness import Peer
from bench.workloads import photographs, textures, vit_b
from ckpd_fast.measure.meter import measure
from ckpd_fast.measure.profile_models import of_shapes
from ckpd_fast.measure.suite import decomposition
from ckpd_fast.measure.suite.decomposition import RANK
from ckpd_fast.runtime import autocast


@pytest.fixture(scope="module")
def work(device, quick):
    small, real = quick and device.type == "cpu", not (quick or os.environ.get("HF_HUB_OFFLINE"))
    torch.manual_seed(0)
    model = vit_b(real, blocks=2 if small else 12).to(device)
    return decomposition.Work(model, (photographs if real else textures)(6 if small else 60).to(device), real)


class Rounded(NamedTuple):
    plan: ckpd.Plan


def in_int8(work):
    """From the plain model, and back to it. One image gives the scales, and small batches stay in the cache."""
    ckpd.quantize(work.model, ckpd.calibrate(work.model, [work.images[:1]]))
    try:
        return Rounded(ckpd.decompose(work.model, ckpd.calibrate(work.model, work.images.split(4)), RANK, work.top_k))
    finally:
        ckpd.dequantize(work.model)


def test_exactness_and_size(figure, work):
    plan = ckpd.decompose(work.model, work.stats, RANK, None)
    asr_error = max(abs(plan.scores[name] / work.exact[name][1] - 1) for name in work.layers)
    figure(f"Largest relative error of BA ({work.label})", work.worst_error(plan, whole=True), "")
    figure("Largest relative error of ASR", asr_error, "")
    figure("Size of the statistics", work.stats.nbytes / 1e6, "MB", "statistics MB")
    assert work.worst_error(plan) < 5e-3 and asr_error < 0.01


def test_decomposition(bench, work):
    decomposition.against_svds(bench, work)


def test_calibration(bench, work):
    decomposition.against_forward(bench, work)


def test_against_peft(bench, work):
    def error(result):
        if not isinstance(result, Rounded):
            return work.worst_error(result)
        # BA has no bound in int8. It is reported, and the choice of layers is what must hold.
        bench.figure("Largest relative error of BA after calibration in int8", work.worst_error(result.plan, True), "")
        best = sorted(work.layers, key=lambda name: work.exact[name][1])[: work.top_k]
        return 0 if set(result.plan.selected) == set(best) else 1

    rounded = {"ours, calibrating in int8": Peer(partial(in_int8, work), "replay+decomposition int8")}
    decomposition.against_peft(bench, work, torch.float32, None if bench.on_gpu else rounded, error)


def test_against_peft_in_bf16(bench, work):
    decomposition.against_peft(bench, work, torch.bfloat16)


def test_ten_times_the_images(figure, device, work):
    for repeat in (1, 10):
        with measure(device) as reading, autocast("auto", device):
            images = ckpd.calibrate(work.model, work.batches * repeat).images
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
    stats = ckpd.calibrate(model, layers.batches)
    with measure(device) as reading:
        plan = ckpd.decompose(model, stats, RANK, 1, memory_budget=1 << 30)
    ((chosen, (b, a)),) = plan.factors.items()
    # BA is the projection of W on the columns of B, so the rest of W has no part in them.
    weight = model.get_submodule(chosen).weight
    assert (b.T @ (weight - b @ a)).norm() < 1e-3 * (b.T @ weight).norm()
    figure(f"Decomposition under a 1 GiB budget, {name}: time", reading.seconds, "s")
    figure(f"Decomposition under a 1 GiB budget, {name}: peak memory", (reading.peak_bytes or 0) / 1e6, "MB")
