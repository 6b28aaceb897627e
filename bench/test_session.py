"""A training step and a whole session of the `cifar100` preset, on random weights and pixels."""

import copy
import importlib.util
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from bench.harness import Peer
from ckpd_fast import ops
from ckpd_fast.adapt.layers.adapter import Adapter
from ckpd_fast.config.loading import override
from ckpd_fast.data.pixels import Images
from ckpd_fast.events import Reporter
from ckpd_fast.learner import Learner
from ckpd_fast.measure.meter import measure
from ckpd_fast.measure.suite.peers import compiled_scan, loop_scan
from ckpd_fast.ops.adapter import reference
from ckpd_fast.runtime import has_fast_bf16
from ckpd_fast.training.adaptation import open_backbone
from ckpd_fast.training.batches import Batches, StoredMeans
from ckpd_fast.training.objective import Objective
from ckpd_fast.training.step import Stepper, parameter_groups
from ckpd_fast.training.views import Exemplars, Views


def pixels(first, classes, shots):
    images = torch.randint(256, (classes * shots, 3, 224, 224), dtype=torch.uint8)
    return images, first + torch.arange(classes).repeat_interleave(shots)


@pytest.fixture(scope="module")
def state(device):
    """After a base session of no steps."""
    classes = 60 if device.type == "cuda" else 4
    settings = {"backbone.pretrained": False, "base.epochs": 0, "runtime.device": str(device)}
    if not importlib.util.find_spec("open_clip"):
        settings["backbone.name"] = "timm:vit_base_patch16_224"
    # With random weights ASR picks at random. These are the layers that it picks on real ones.
    layers = (
        ["*.[01].attn.in_proj", "*.[0-3].mlp.c_proj"]
        if "backbone.name" not in settings
        else ["*.[01].attn.qkv", "*.[0-3].mlp.fc2"]
    )
    settings |= {"adapt.select": layers, "session.steps": 10}
    learner = Learner("cifar100", settings | {"session.lr": 1e-3, "session.backbone_lr": 1e-5})
    learner.learn(list(zip(*pixels(0, classes, 1), strict=True)))
    return learner._state


def peer_scan_2d(u, delta, A, B, C, D, bias):
    """Four copies of the grid, through mamba-ssm's kernel if it is there, or else the loop, compiled on a CPU."""
    rows = torch.arange(u.shape[1] * u.shape[2], device=u.device)
    columns = rows.view(u.shape[1:3]).T.flatten()
    total = 0
    for k, order in enumerate((rows, columns, rows.flip(0), columns.flip(0))):
        x, step, b, c = (t.flatten(1, 2)[:, order].mT for t in (u, delta[:, :, :, k], B[:, :, :, k], C[:, :, :, k]))
        if u.is_cuda and importlib.util.find_spec("selective_scan_cuda"):
            y = ops.selective_scan(x, step, A[k], b, c, D[k], None, bias[k], True, backend="mamba")
        else:
            y = (loop_scan if u.is_cuda else compiled_scan)(x, step, A[k], b, c, D[k], bias[k])
        total = total + y.mT[:, order.argsort()]
    return total.view(u.shape)


@contextmanager
def stock_pytorch():
    def three_matmuls(self, b, a, start, x, weight, bias, int8):
        # The peer's W' is formed once, so it pays for the adapter's rank alone.
        if "remainder" not in vars(self):
            self.remainder = weight if start is None else weight - start[0].float() @ start[1].float()
        return reference.forward(x, self.remainder, b, a, bias)

    with patch.object(ops, "selective_scan_2d", peer_scan_2d), patch.object(Adapter, "_linear", three_matmuls):
        yield


def test_step(compare, device, quick, state):
    """The preset's own batch, in the device's default precision on both sides."""
    if quick and device.type == "cpu":
        pytest.skip("left out of the quick form")
    config, schedule, old = state.config, state.config.session, torch.arange(len(state.classes))
    classifier = copy.deepcopy(state.classifier)
    images, exemplars = Images(*pixels(len(old), 5, 1), ""), Exemplars(classifier.memory.images.cpu(), old)
    views = Views(classifier, images, exemplars, schedule.augment, config.runtime, 0, Reporter(None, 1, device))
    classifier.grow(5)
    open_backbone(classifier.backbone, config, None, views, views.exemplars, 0)
    groups = parameter_groups(classifier, schedule)
    views.freeze(classifier.backbone.frozen_stages())
    shuffled = torch.cat([views.new, views.exemplars])
    batch = Batches(views, shuffled, schedule.batch, 0, StoredMeans(schedule.means, old)).at(0)

    def stepper(stock, **runtime):
        settings = config.runtime.model_copy(update=runtime)
        step = Stepper(Objective(classifier, views, {}), [dict(group) for group in groups], schedule, settings)

        def run(batch):
            # A learning rate of 0 lets all contenders share one model.
            with stock_pytorch() if stock else nullcontext():
                return step(batch, 0.0)

        return run

    # The peer's loops keep too many states for the whole batch. A GPU's loop is no fair peer, and has no target.
    fast = device.type == "cuda" and importlib.util.find_spec("selective_scan_cuda")
    pieces = {} if fast else {"micro_batch": 2}
    ours, stock = stepper(False), stepper(True, cuda_graph=False, **pieces)
    # A CPU takes minutes, so there both sides warm up, and are compared, on one piece.
    first = batch if device.type == "cuda" else batch.piece(0, schedule.batch // 2)
    precision = "bf16" if has_fast_bf16(device) else "fp32"
    name = "stock" if fast else "stock, in pieces of 4 rows"
    peers = {name: Peer(partial(stock, batch), "step" if fast or device.type == "cpu" else None, partial(stock, first))}
    if device.type == "cuda":
        peers["ours without a CUDA graph"] = Peer(partial(stepper(False, cuda_graph=False), batch))
        compiled = Peer(partial(stepper(True, compile=True), batch), "step compiled")
        peers["stock, compiled"] = compiled if fast else "needs mamba-ssm"
    compare(
        f"One step: {schedule.batch} images and {schedule.means} mean maps, {precision}",
        # The third call records the graph.
        ours=Peer(partial(ours, batch), warm_up=lambda: [ours(first) for _ in range(3)][-1]),
        error=lambda loss: abs(float(loss / stock(first)) - 1),
        tolerance=2e-2,
        peers=peers,
    )


def test_session(figure, device, quick, state):
    steps = 100 if device.type == "cuda" else 1 if quick else 2
    learner = Learner._of(replace(state, config=override(state.config, {"session.steps": steps})))
    record = learner.learn(list(zip(*pixels(len(state.classes), 5, 1 if device.type == "cpu" else 5), strict=True)))
    assert len(record["layers"]) == 6
    for stage, seconds in record["stages"].items():
        figure(f"A session of {steps} steps after {len(state.classes)} classes: {stage}", seconds, "s")


@pytest.mark.parametrize(("classes", "shots"), [(100, 5), (100, 50), (1000, 5)])
def test_ten_times_the_images_and_classes(figure, device, quick, classes, shots):
    """On a tiny backbone, so that the library's own bookkeeping would show if it grew faster than the job."""
    if quick:
        pytest.skip("left out of the quick form")
    settings = {"backbone": {"name": "timm:test_vit", "image_size": 32, "pretrained": False}, "adapt.rank": 8}
    learner = Learner("small", settings | {"base.steps": 0, "runtime.device": str(device)})
    images = torch.randint(256, (classes * shots + 25, 3, 32, 32), dtype=torch.uint8)
    base = [(image, index // shots) for index, image in enumerate(images[25:])]
    with measure(device) as reading:
        learner.learn(base)
        learner.learn([(image, f"new {index // 5}") for index, image in enumerate(images[:25])])
        assert learner.evaluate(base).images == len(base)
    name = f"Learning {classes} classes of {shots} images, adding 5 and scoring, on a tiny backbone"
    figure(f"{name}: time", reading.seconds, "s")
    figure(f"{name}: peak memory", (reading.peak_bytes or 0) / 1e6, "MB")
