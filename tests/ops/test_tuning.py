import json
import warnings

import pytest
import torch

from ckpd_fast import ops
from ckpd_fast.measure import timing, tune
from ckpd_fast.ops import machine, tuning
from ckpd_fast.ops.backends import Backend
from ckpd_fast.ops.covariance.op import COVARIANCE
from ckpd_fast.ops.cuda import catalogue
from tests.cli.conftest import ckpd  # noqa: F401
from tests.compare import assert_as_exact_as_pytorch
from tests.ops import test_adapter, test_covariance, test_scan

CPU = torch.device("cpu")
SMALL = "tune", "accumulate_covariance", "--shape=64x16", "--device=cpu"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)


def taken(rows=64, width=16):
    ops.accumulate_covariance(torch.zeros(width, width), torch.randn(rows, width))
    return ops.last_choices()["accumulate_covariance"].backend


@pytest.fixture
def slow_native(monkeypatch):
    """By the clock that the tuner reads."""
    record = timing.Contender.record

    def slowed(contender):
        contender.run()
        seconds = 2.0 if ops.last_choices()["accumulate_covariance"].backend == "native" else 1.0
        return record(contender) | {"seconds": seconds}

    monkeypatch.setattr(timing.Contender, "record", slowed)


def test_the_winner_serves_like_calls_in_a_later_process_until_it_is_forgotten(ckpd, slow_native):  # noqa: F811
    assert taken() == "native" and "2.00×" in ckpd(*SMALL).out
    tuning.reread()
    assert (taken(), taken(100, 24), taken(6400, 16)) == ("blas", "blas", "native")
    ckpd("tune", "--forget", "--device=cpu")
    assert taken() == "native"


def test_a_winner_that_cannot_take_a_call_is_passed_over(ckpd, slow_native):  # noqa: F811
    ckpd(*SMALL)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert taken() == "native"
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("code", [lambda *_: None, lambda *_: 1 / 0])
def test_a_wrong_candidate_never_wins(ckpd, slow_native, monkeypatch, code):  # noqa: F811
    monkeypatch.setitem(COVARIANCE.backends, "blas", Backend(code))
    assert "left out blas" in ckpd(*SMALL).err and taken() == "native"


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:90], "damaged"),
        (lambda _: "[]", "damaged"),
        (lambda _: "[" * 100_000, "nested"),
        (lambda text: text + " " * (5 << 20), "larger than"),
        (lambda text: text.replace('"sizes": [', '"sizes": [0,'), "damaged"),
        (changed(entries=[{"decision": "linear"}]), "damaged"),
        (changed(entries=7), "damaged"),
        (changed(device="Another GPU"), "timed on 'Another GPU'"),
        (changed(revision=0), "other kernels"),
    ],
)
def test_a_damaged_or_foreign_table_is_ignored_with_one_message(ckpd, slow_native, damage, message):  # noqa: F811
    ckpd(*SMALL)
    path = tuning.own_table(CPU)
    path.write_text(damage(path.read_text()))
    tuning.reread()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (taken(), taken(65)) == ("native", "native")
    assert [message in str(warning.message) for warning in caught] == [True]
    ckpd(*SMALL)
    assert taken() == "blas"


@pytest.mark.parametrize("path", sorted(tuning.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_a_shipped_table_is_this_releases(path, monkeypatch):
    monkeypatch.setattr(machine, "kind_of", lambda _: json.loads(path.read_bytes())["device"])
    decisions = {decision for job in tune.JOBS.values() for decision in job.decisions}
    assert {entry.decision for entry in tuning.tables(CPU)[path]} <= decisions


@pytest.mark.parametrize("name", tune.JOBS)
def test_every_job_meets_a_decision_and_all_its_candidates_are_right(name):
    shape = {"linear": "256x256x128", "causal_conv1d": "1x8x8x4"}.get(
        name, "x".join("8" * len(tune.JOBS[name].work.sizes))
    )
    results = list(tune.tune([name], [shape], CPU))
    assert results and all(len(result.entry.seconds) > 1 and not result.failures for result in results)


@pytest.mark.parametrize(("arguments", "message"), [(["scan"], "selective_scan"), (["--shape=3x3"], "the one op")])
def test_bad_input_is_named(ckpd, arguments, message):  # noqa: F811
    assert message in ckpd("tune", *arguments, fails=True).message


@pytest.mark.parametrize("index", range(1, 6))
def test_each_covariance_tile(triton_device, index):
    from ckpd_fast.kernels.covariance import TILES

    with tuning.forcing(dict.fromkeys(("covariance tile", "cross tile"), list(TILES)[index])):
        test_covariance.check(triton_device, "triton", (1, 600, 168), torch.float16, "dense", False)
        test_covariance.check(triton_device, "triton", (2, 35, 24), torch.float32, "dense", True)


@pytest.mark.parametrize("winners", [("fused", "64x32"), ("merged", "64x16"), ("merged", "128x32")], ids=" ".join)
def test_each_adapter_kernel_with_starting_factors(triton_device, winners):
    x, frozen, b, a, bias = (t.to(triton_device) for t in test_adapter.layer(20, 70, 40, 24))
    b0, a0 = b + torch.randn_like(b) / 8, a + torch.randn_like(a) / 8
    with tuning.forcing(dict(zip(("adapter kernel", "merge tile"), winners, strict=True))):
        assert_as_exact_as_pytorch(
            lambda x, b, a: ops.adapter_linear(x, frozen, b, a, bias, start=(b0, a0), backend="triton"),
            lambda x, b, a: test_adapter.textbook(x, frozen.to(x) - b0.to(x) @ a0.to(x), b, a, bias.to(x)),
            [x, b, a],
        )


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("index", range(5))
def test_each_scan_tile(index):
    winners = {f"scan {way} tile": list(tiles)[index] for way, tiles in catalogue.TILES.items()}
    with tuning.forcing(winners):
        inputs = test_scan.sequence(2, 70, 45, 150, device="cuda")
        assert_as_exact_as_pytorch(
            lambda *x: ops.selective_scan(*x, True, backend="native"), test_scan.textbook, inputs
        )
