"""Files written by released versions. They are never regenerated: a new format adds a folder beside them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_model

import ckpd_fast as ckpd
from ckpd_fast.experiments.run import read_results
from ckpd_fast.report import tables
from ckpd_fast.report.groups import group_runs
from tests.adapt.oracle import mlp
from tests.tiny import pairs

V1 = Path(__file__).parent / "v1"
ANSWERS = json.loads((V1 / "answers.json").read_bytes())


def probe(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square().sin().abs().view(shape).float()


@pytest.mark.parametrize("head", ["etf", "prototype"])
def test_a_model_gives_the_same_scores_and_goes_on_learning(tmp_path, head):
    learner = ckpd.Learner.load(shutil.copytree(V1 / head, tmp_path / "model"), {"runtime.device": "cpu"})
    torch.testing.assert_close(learner.model(probe(2, 3, 8, 8)), torch.tensor(ANSWERS[head]), rtol=0, atol=1e-4)
    learner.learn(pairs("z", 2))
    learner.save(tmp_path / "model")
    assert ckpd.Learner.load(tmp_path / "model").classes == list("abcdefghz")


def test_results_give_the_same_summary():
    assert tables.summary(group_runs({"v1": read_results(V1 / "results.json")})).rows == ANSWERS["summary"]


def test_statistics_give_the_stored_plan_and_the_plan_injects():
    load_model(model := mlp(), V1 / "mlp.safetensors")
    stored = ckpd.Plan.load(V1 / "plan.safetensors")
    again = ckpd.decompose(model, ckpd.Statistics.load(V1 / "statistics.safetensors"), 3, 2)
    assert stored.scores == ANSWERS["scores"] == pytest.approx(again.scores, rel=1e-4)
    assert stored.selected == again.selected
    for name in stored.selected:
        torch.testing.assert_close(*(torch.mm(*plan.factors[name]) for plan in (stored, again)), rtol=0, atol=1e-4)
    before = model(probe(3, 12))
    ckpd.inject(model, stored)
    torch.testing.assert_close(model(probe(3, 12)), before)
