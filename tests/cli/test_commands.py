import csv
import json
import shutil
from pathlib import Path

import pytest

from ckpd_fast.ops.backends import Backend
from ckpd_fast.ops.covariance.op import COVARIANCE
from tests.tiny import write_classes

ODD = ["<b>x<b>", "=1+1", "$\\oops$ [red], é"]


def read(path):
    return json.loads(Path(path).read_bytes())


def test_run(ckpd, recipes, dataset):
    printed = ckpd("run", recipes["etf"], "--data", dataset, "--tensorboard", "logs")
    results = read("runs/etf/results.json")
    sessions = results["sessions"]
    assert [(s["classes"], len(s["layers"]), s["scored_images"]) for s in sessions] == [
        (4, 0, 20),
        (6, 3, 30),
        (8, 3, 40),
    ]
    assert results["average_accuracy"] == pytest.approx(sum(s["accuracy"] for s in sessions) / 3)
    assert f"{results['average_accuracy']:.2f}" in printed.out and "session 2" in printed.err
    assert results["backends"]["selective_scan_2d"] == "native" and results["shots"] == "drawn with seed 0"
    assert results["cost"]["merged_backbone"] == results["cost"]["original_backbone"]
    assert Path("runs/etf/report.html").exists()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert len(EventAccumulator("logs").Reload().Scalars("loss/session 1")) == 12


def test_a_sweep_shares_its_base_session_and_equals_single_runs(ckpd, recipes, dataset):
    common = [recipes["prototype"], "--data", dataset, "--set", "base.steps=3", "--set", "session.steps=2"]
    printed = ckpd("sweep", *common, "--vary", "adapt.method=ckpd,freeze", "--vary", "seed=0,1", "--out", "sweep")
    assert printed.err.count("session 0: 4 new classes") == 1
    rows = list(csv.reader(Path("sweep/summary.csv").read_text("utf-8-sig").splitlines()))
    assert [row[:2] for row in rows[1:]] == [[f"prototype adapt.method={name}", "2"] for name in ("ckpd", "freeze")]
    ckpd("run", *common, "--seed", 1, "--set", "base.seed=0", "--out", "single")
    swept, single = (
        read(f"{run}/results.json")["sessions"][-1] for run in ("sweep/adapt.method=ckpd,seed=1", "single")
    )
    assert (swept["scores"], swept["per_class"]) == (single["scores"], single["per_class"])


def test_train_move_learn_predict_evaluate_export(ckpd, recipes):
    ckpd("train", write_classes(Path("first"), "ab", 6), "--out", "old", "--preset", recipes["prototype"])
    shutil.rmtree("first")
    Path("old").rename("model")
    ckpd("learn", "model", write_classes(Path("second"), ODD, 3))
    fresh = write_classes(Path("fresh"), ["a", *ODD], 1, first=70)

    rows = list(csv.DictReader(ckpd("predict", "model", fresh).out.splitlines()))
    assert [row["label"] for row in rows] == [ODD[2], ODD[0], "'=1+1", "a"]
    best = json.loads(ckpd("predict", "model", fresh / "=1+1/70.png", "--top-k", 2, "--format", "json").out)
    assert best[0]["label"] == "=1+1" and best[0]["score"] > best[1]["score"]
    table = ckpd("evaluate", "model", fresh).out
    assert all(name in table for name in ODD) and Path("confusion.png").exists()
    assert json.loads(ckpd("evaluate", "model", fresh, "--json").out)["accuracy"] == 100
    ckpd("export", "model", "out")
    assert read("out/classifier.json")["classes"] == ["a", "b", *sorted(ODD)]

    assert (
        "already holds a model"
        in ckpd("train", fresh, "--out", "model", "--preset", recipes["etf"], fails=True).message
    )
    assert "not an empty folder" in ckpd("export", "model", "out", fails=True).message
    Path("third/z").mkdir(parents=True)
    Path("third/z/bad.jpg").write_text("not an image")
    refused = ckpd("learn", "model", "third", fails=True)
    assert "bad.jpg" in refused.message and "step" not in refused.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run smal", "the presets are"),
        ("run --set rank", "expected KEY=VALUE"),
        ("run --set adapt.rnak=3", "did you mean adapt.rank"),
        ("run small", "needs --data"),
        ("run small --data nowhere", "nowhere is not a folder"),
        ("run small --data .", "no known layout"),
        ("predict nowhere x.png", "nowhere is not a model folder"),
        ("train nowhere --out m", "nowhere is not a folder"),
        ("report nowhere", "no run at nowhere"),
        ("profile --shape 12", "expected OUTxIN"),
        ("doctor --device tpu", "device: expected auto"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(ckpd, arguments, message):
    assert message in ckpd(*arguments.split(), fails=True).message
    assert list(Path().iterdir()) == []


def test_doctor_fails_on_a_wrong_kernel(ckpd, monkeypatch, pardoned):
    assert "FAILED" not in ckpd("doctor").out
    monkeypatch.setitem(COVARIANCE.backends, "native", Backend(lambda *_: None))
    assert "FAILED" in ckpd("doctor", "--device", "cpu", fails=True).out


def test_profile(ckpd, backbone_folder, dataset):
    assert (
        "4 layers, 3 images"
        in ckpd("profile", "--shape=8x24", "--shape=24x8", "--repeat=2", "--images=3", "--rank=2").out
    )
    options = ["--rank=4", "--data", dataset, "--trace=trace.json", "--plot=spectra.png"]
    printed = ckpd("profile", f"timm:local-dir:{backbone_folder}", *options).out
    assert "tokens/s" in printed and "layers/s" in printed and Path("spectra.png").exists()
    assert {"calibrate", "decompose"} <= {event["name"] for event in read("trace.json")["traceEvents"]}
