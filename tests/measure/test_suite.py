import json
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from bench.pages.stored import RESULTS
from ckpd_fast.measure import ceiling, timing
from ckpd_fast.measure.suite import run as suite
from ckpd_fast.measure.suite.race import Bench, Peer
from tests.cli.conftest import ckpd  # noqa: F401

CPU = torch.device("cpu")
# Stands in for the interpreter that runs a stage.
STAGE = f"""#!{sys.executable}
import json, os, sys, time
name, path = sys.argv[4], sys.argv[-1]
figures = [{{"name": "kept", "value": 1, "unit": "", "target": None}}]
with open(path, "w") as file:
    json.dump(dict(format_version=1, suite=name, cases=[], figures=figures, failures=[], skipped=[]), file)
if name == "checks":
    print("last words", flush=True)
    os.abort()
if name == "scan":
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)


@pytest.mark.parametrize("error", [0.2, float("nan")])
def test_a_wrong_result_is_never_timed(error):
    keep, peer = Mock(), Mock()
    with pytest.raises(AssertionError, match="nothing was timed"):
        Bench(CPU, True, 0, keep).compare("", ours=list, error=lambda _: error, tolerance=0.1, peers={"": Peer(peer)})
    assert not keep.called and not peer.called


def test_a_stage_that_crashes_or_hangs_loses_no_other(ckpd, monkeypatch, tmp_path):  # noqa: F811
    (tmp_path / "python").write_text(STAGE)
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(suite, "STAGES", {"checks": 5, "scan": 1, "mamba": 4})
    ckpd("bench", "--suite", "--minutes=0.2", "--out=s.json", "--device=cpu", fails=True)
    stages = json.loads(Path("s.json").read_bytes())["stages"]
    assert [stage["outcome"] for stage in stages] == ["FAILED", "out of time", "passed"]
    assert all(stage["figures"] for stage in stages) and "last words" in stages[0]["failures"][0]


def test_a_case_that_fails_loses_no_other(monkeypatch, tmp_path):
    from ckpd_fast.measure.suite import covariance

    monkeypatch.setattr(covariance, "cases", lambda bench: [lambda: 1 / 0, lambda: bench.figure("after", 1, "")])
    suite.run_stage("covariance", CPU, True, tmp_path / "s.json")
    stage = json.loads((tmp_path / "s.json").read_bytes())
    assert "ZeroDivisionError" in stage["failures"][0] and stage["figures"][0]["name"] == "after"


@pytest.mark.parametrize("name", ["scan", "adapter", "decomposition", "training", "mamba"])
def test_each_stage_races_its_peers(name, monkeypatch, tmp_path):
    pytest.importorskip("peft")
    monkeypatch.setattr(ceiling, "_best", lambda *_: 1.0)
    monkeypatch.setattr(timing, "race", lambda every, *_: [each.samples.append(1.0) for each in every])
    suite.run_stage(name, CPU, True, tmp_path / "s.json")
    ceiling.linear_rate.cache_clear(), ceiling._copy_rate.cache_clear()
    stage = json.loads((tmp_path / "s.json").read_bytes())
    assert not stage["failures"] and stage["cases"] and all(case["peers"] for case in stage["cases"]), stage["failures"]


def test_the_report_compares_a_suite_with_an_op_and_with_an_earlier_release(ckpd):  # noqa: F811
    assert "Covariance op" in ckpd("bench", "--suite", "--stage=covariance", "--quick", "--out=<s>.json").out
    printed = ckpd("bench", "accumulate_covariance", "--shape=9x4", "--rounds=1", "--json", "--out=op.json").out
    Path("piped.json").write_text(printed, encoding="utf-16")  # as PowerShell redirects it
    earlier = RESULTS / "amd-epyc-avx2-2-threads-covariance.json"
    ckpd("report", "<s>.json", "op.json", "piped.json", earlier)
    page, (_, suites, ops) = Path("report/report.html").read_text(), Path("report/speed.csv").read_text().splitlines()
    assert "&lt;s&gt;.json" in page and "<s>" not in page and Path("report/plots/shapes.pdf").exists()
    assert suites.count("×") == ops.count("×") == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: text.replace('"ours"', '"gone"'),
        lambda text: text.replace('"seconds": 0.0', '"seconds": -0.0'),
        lambda _: '{"kind": "profile"}',
    ],
)
def test_a_damaged_file_is_named(ckpd, damage):  # noqa: F811
    Path("s.json").write_text(damage((RESULTS / "amd-epyc-avx2-2-threads-covariance.json").read_text()))
    assert "s.json is damaged" in ckpd("report", "s.json", fails=True).message and not Path("report").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "either an OP"), (["--suite", "batched_svd"], "either an OP"), (["--suite", "--stage=x"], "covariance")],
)
def test_bad_input_is_named(ckpd, arguments, message):  # noqa: F811
    assert message in ckpd("bench", *arguments, fails=True).message and not list(Path().iterdir())


@pytest.mark.parametrize("name", ["report.html", "tables.md", "speed.csv", "plots/shapes.pdf"])
def test_a_report_replaces_only_its_own_files(ckpd, name):  # noqa: F811
    arguments, own = ("report", RESULTS / "amd-epyc-avx2-2-threads-covariance.json"), Path("report", name)
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    assert "--overwrite" in ckpd(*arguments, fails=True).message and own.read_text() == "mine"
    if name == "report.html":
        ckpd(*arguments, "--overwrite")
        ckpd(*arguments)
