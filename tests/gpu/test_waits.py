"""Where the host waits for the device, and the step as a CUDA graph. These are counts, not timings."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast.models.heads.prototype import PrototypeHead
from ckpd_fast.ops.svd import gram
from ckpd_fast.training.graphs import Graphed
from ckpd_fast.training.step import Stepper
from tests.simulated.stream import counting
from tests.tiny import pairs

pytestmark = pytest.mark.gpu
RECIPES = {
    "etf": {"base.augment": {"crop": 0.6, "flip": True, "jitter": 0.4, "cutout": 0.25, "mixup": 0.2}},
    "prototype": {"base.remember": 2, "base.optimizer": "adamw"}
    | {"base.clip": 1, "session.replay": 4, "session.distill": 1, "adapt.blocks": 1, "adapt.dropout": 0.1}
    | {"session.augment": {"views": 2, "warp": 0.1}, "runtime.micro_batch": 4},
}


def trained(recipes, head, **settings):
    short = {"runtime.device": "cuda", "base.steps": 5, "base.batch": 8, "session.steps": 5, "session.batch": 4}
    learner = ckpd.Learner(recipes[head], short | RECIPES[head] | settings)
    learner.learn(pairs("abcd", 4))
    learner.learn(pairs("ef", 2))
    return learner.model.state_dict()


def test_the_count_sees_each_kind_of_wait_and_devices_do_not_mix(waits):
    x = torch.ones(3, device="cuda")
    for wait in (x.cpu, x.sum().item, x.nonzero, lambda: x[x > 0], lambda: x[[0, 1]], torch.ones(3).cuda):
        with waits() as found:
            wait()
        assert found
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)


@pytest.mark.parametrize("options", [{}, {"scaling": "max"}, {"method": "asvd"}])
def test_a_calibration_waits_once_at_its_end(waits, options):
    model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 24, batch_first=True)).cuda()
    with waits() as found:
        ckpd.calibrate(model, [torch.randn(2, 5, 8)] * 4, **options)
    assert len(found) == 1, found


@pytest.mark.weights
def test_decomposing_vit_b_waits_at_most_ten_times_and_takes_no_full_svd(waits, monkeypatch, record_property):
    from bench.workloads import photographs, vit_b

    model = vit_b(pretrained=True)
    stats = ckpd.calibrate(model, photographs(20).split(10))
    model.cuda()
    monkeypatch.delattr(gram, "direct_triplet")
    sides, svdvals = [], torch.linalg.svdvals
    monkeypatch.setattr(torch.linalg, "svdvals", lambda matrix: sides.append(min(matrix.shape)) or svdvals(matrix))
    with waits() as found:
        plan = ckpd.decompose(model, stats, 128, 6)
    record_property("waits", found)
    assert len(plan.scores) == 48 and len(found) <= 10, found
    assert sides and max(sides) <= 768 // 2


@pytest.mark.parametrize("head", RECIPES)
def test_steps_never_wait_and_a_graph_gives_the_eager_result(recipes, head, waits, monkeypatch):
    step, replay, found, launches = Stepper.__call__, torch.cuda.CUDAGraph.replay, [], []

    def watched(stepper, batch, scale):
        # A real capture waits once, to free memory.
        with nullcontext([]) if stepper._graphed and batch.step == 2 else waits() as within:
            loss = step(stepper, batch, scale)
        found.extend(within)
        return loss

    monkeypatch.setattr(Stepper, "__call__", watched)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: launches.append(replay(graph)))
    eager = trained(recipes, head, **{"runtime.cuda_graph": False})
    assert not launches
    torch.testing.assert_close(trained(recipes, head), eager, rtol=1e-3, atol=1e-4)
    assert len(launches) == 2 * 3 and not found, found


@pytest.mark.filterwarnings("error:the step runs eagerly")
def test_a_graph_records_the_features_of_the_last_steps(recipes):
    long = {"base.steps": 28, "base.batch": 4}
    eager = trained(recipes, "prototype", **long, **{"runtime.cuda_graph": False})
    torch.testing.assert_close(trained(recipes, "prototype", **long), eager, rtol=1e-3, atol=1e-4)


def test_a_step_that_waits_runs_eagerly_and_is_never_captured(recipes, monkeypatch):
    losses = PrototypeHead.row_losses

    def waiting(head, features, *rest):
        assert not torch.cuda.is_current_stream_capturing() and features.isfinite().all()
        return losses(head, features, *rest)

    monkeypatch.setattr(PrototypeHead, "row_losses", waiting)
    with pytest.warns(UserWarning, match="runs eagerly.*waits for the GPU"):
        fallen = trained(recipes, "prototype")
    torch.testing.assert_close(fallen, trained(recipes, "prototype", **{"runtime.cuda_graph": False}))


def test_a_capture_that_fails_names_the_setting():
    def refusing(x):
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not while capturing")
        return y

    graphed, x = Graphed(refusing, torch.device("cuda")), torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=r"not while capturing.*runtime\.cuda_graph=false"):
        for _ in range(3):
            graphed(x)


def test_a_finished_session_frees_its_graph_without_the_garbage_collector(recipes, monkeypatch):
    replay, graphs = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(weakref.ref(graph)) or replay(graph)
    )
    gc.disable()
    try:
        trained(recipes, "prototype")
        assert graphs and not any(graph() for graph in graphs)
    finally:
        gc.enable()


def test_a_graph_takes_most_of_a_steps_launches_from_the_host(recipes, monkeypatch, pytestconfig, record_property):
    if not pytestconfig.pluginmanager.has_plugin("tests.simulated.plugin"):
        pytest.skip("only the simulated device counts launches")
    step, counts = Stepper.__call__, []

    def counted(*arguments):
        with counting() as found:
            loss = step(*arguments)
        counts.append(found.launches)
        return loss

    monkeypatch.setattr(Stepper, "__call__", counted)
    trained(recipes, "etf")
    eager, graphed = counts[-4], counts[-1]
    record_property("launches", (eager.total(), graphed.total()))
    assert eager["merge_kernel"] and not eager["graph"] and graphed["graph"] == 1 and not graphed["merge_kernel"]
    assert graphed.total() < eager.total() / 3
