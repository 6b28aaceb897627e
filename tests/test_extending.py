"""The examples of docs/extending.md, as a user's own file."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast import extend
from ckpd_fast.experiments.run import read_results
from tests.adapt.oracle import covariance, inputs_of, mlp
from tests.tiny import pairs

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
MINE = {"head": "nearest-mean", "adapt.method": "quiet", "adapt.select": "flatness", "session.losses.sparse": 0.1}


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "mine.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def mine(plugin):
    return runpy.run_path(str(plugin), run_name=__name__)


def test_a_method_and_a_score_in_the_four_calls(mine):
    model, x = mlp(), torch.randn(30, 7, 12)
    with pytest.raises(ValueError, match=r'needs statistics from calibrate\(..., method="quiet"'):
        ckpd.decompose(model, ckpd.calibrate(model, [x]), 2, method="quiet", top_k=None)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x], method="quiet"), 2, None, method="quiet", select="flatness")
    assert plan.scores == pytest.approx({name: float(s[0] / s[-2]) for name, s in plan.spectra.items()})
    for name, rows in inputs_of(model, plan.selected, x).items():
        a, c = plan.factors[name][1].double(), covariance(rows, 30)
        assert float((a @ c @ a.T).trace()) == pytest.approx(float(torch.linalg.eigvalsh(c)[:2].sum()), rel=1e-2)


def test_all_of_them_in_a_learner(mine, recipes, tmp_path):
    backbone = {"backbone.name": "timm:pocket_vit", "backbone.pretrained": False}
    learner = ckpd.Learner(recipes["prototype"], MINE | backbone)
    learner.learn(pairs("abc", 8))
    assert len(learner.learn(pairs("de", 4))["layers"]) == 3
    learner.save(tmp_path)
    assert ckpd.Learner.load(tmp_path).evaluate(pairs("abcde", 4, first=50)).accuracy >= 90


def test_a_loss_term_adds_its_weighted_mean(recipes):
    extend.register_loss("three", lambda rows: rows.summaries.new_tensor(3.0), replace=True)
    losses = []
    for weight in (0, 0.5):
        learner = ckpd.Learner(
            recipes["prototype"], {"base.steps": 1, "base.losses.three": weight, "runtime.micro_batch": 4}
        )
        learner.learn(pairs("ab", 8), callback=lambda event: event["kind"] == "step" and losses.append(event["loss"]))
    assert losses[1] - losses[0] == pytest.approx(1.5)


def test_an_op(mine):
    x = torch.randn(4, 4)
    for rows, backend in ((x, "fused"), (x.T, "reference")):
        assert torch.equal(mine["squared_relu"](rows), rows.relu() ** 2)
        assert ckpd.ops.last_choices()["squared_relu"].backend == backend


def test_a_sweep_from_the_command_line_and_a_model_without_its_file(plugin, recipes, dataset, tmp_path):
    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "ckpd_fast", *arguments], capture_output=True, text=True)

    settings = ["--set=head=nearest-mean", "--set=base.steps=2", "--vary=adapt.method=ckpd,quiet"]
    swept = command("--plugin", plugin, "sweep", recipes["prototype"], "--data", dataset, *settings, "--out", tmp_path)
    assert swept.returncode == 0, swept.stderr
    assert read_results(tmp_path / "adapt.method=quiet")["complete"]
    refused = command("predict", tmp_path / "adapt.method=quiet/model", dataset / "test")
    assert refused.returncode and "got 'nearest-mean'" in refused.stderr and "--plugin" in refused.stderr


@pytest.mark.parametrize(
    ("key", "value", "known"),
    [
        ("head", "x", "'etf', 'prototype'"),
        ("adapt.method", "x", "'ckpd', 'kpd'"),
        ("adapt.select", "x", "'asr', 'energy'"),
        ("base.losses", {"x": 1}, ""),
    ],
)
def test_an_unknown_name_lists_the_known_ones(recipes, key, value, known):
    with pytest.raises(ValueError, match=f"{key}: expected one of {known}.*got 'x'"):
        ckpd.Learner(recipes["prototype"], {key: value})


def test_a_name_is_not_taken_over_by_accident():
    extend.register_score("twice", max, replace=True)
    with pytest.raises(ValueError, match="already registered"):
        extend.register_score("twice", min)
    with pytest.raises(ValueError, match="built-in method"):
        extend.register_method("ckpd", max, replace=True)


def test_factors_of_the_wrong_shape_are_named():
    extend.register_method("crooked", lambda site, rank: (site.weight, site.weight), replace=True)
    model = mlp()
    with pytest.raises(ValueError, match=r"'crooked' gave B .* for layer '0'"):
        ckpd.decompose(
            model, ckpd.calibrate(model, [torch.randn(9, 12)], method="crooked"), 2, select=["0"], method="crooked"
        )
