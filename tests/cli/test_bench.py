import json
from pathlib import Path

import pytest

from ckpd_fast import ops
from ckpd_fast.measure import timing
from ckpd_fast.measure.op_workloads import WORKLOADS
from ckpd_fast.ops.backends import Backend
from ckpd_fast.ops.covariance.op import COVARIANCE

OPS = sorted(set(ops.__all__) - {"last_choices", "reference_only"})


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("op", OPS)
def test_every_op_runs_on_given_shapes(ckpd, op, dtype):
    names = list(WORKLOADS.find("op", op).sizes)
    shapes = [f"--shape={'x'.join([size] * len(names))}" for size in "34"]
    results = json.loads(ckpd("bench", op, *shapes, "--dtype", dtype, "--rounds=2", "--json", "--device=cpu").out)
    assert [case["shape"] for case in results["cases"]] == [dict.fromkeys(names, size) for size in (3, 4)]
    for case in results["cases"]:
        assert case["peers"] and "reference" not in case["backend"] and case["error"] < 2e-2
        for timed in (case["ours"], *case["peers"].values()):
            assert timed["rounds"] == 2 and 0 < timed["min_seconds"] <= timed["seconds"] <= timed["max_seconds"]


@pytest.mark.parametrize("shape", ["30x8", "30,8", " 30 × 8 ", "30 8"])
def test_a_table_and_a_file(ckpd, shape):
    arguments = "bench", "accumulate_covariance", "--shape", shape, "--rounds=1", "--out=b.json", "--device=cpu"
    printed, written = ckpd(*arguments).out, Path("b.json").read_bytes()
    assert "rows 30, width 8" in printed and "syrk" in printed and "syrk" in json.loads(written)["cases"][0]["peers"]
    assert "exists" in ckpd(*arguments, fails=True).message and Path("b.json").read_bytes() == written


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scan"], "selective_scan_2d"),
        (["selective_scan", "--shape=2x3"], "batch x channels x length x states"),
        (["accumulate_covariance", "--shape=0x3"], "above 0"),
        (["accumulate_covariance", "--shape=9x99999999"], "do not fit in memory"),
        (["accumulate_covariance", "--dtype=int8"], "--dtype: expected"),
        (["batched_svd", "--shape=1x4x4x9"], "rank: expected 1 to 4"),
    ],
)
def test_bad_input_is_named(ckpd, arguments, message):
    assert message in ckpd("bench", *arguments, fails=True).message


def test_a_wrong_result_is_not_timed(ckpd, monkeypatch):
    monkeypatch.setitem(COVARIANCE.backends, "native", Backend(lambda *_: None))
    assert (
        "nothing was timed" in ckpd("bench", "accumulate_covariance", "--shape=9x4", "--device=cpu", fails=True).message
    )
