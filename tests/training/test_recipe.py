"""The ingredients of later sessions, each against what it should give."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

import ckpd_fast as ckpd
from ckpd_fast.config.loading import load_config
from ckpd_fast.config.schema import PrototypeSettings
from ckpd_fast.config.trees import flatten
from ckpd_fast.experiments.run import run
from ckpd_fast.inference.scoring import StageCache
from ckpd_fast.models.heads import ClassStatistics, PrototypeHead
from ckpd_fast.report import tables
from ckpd_fast.report.groups import group_runs
from ckpd_fast.training.memory import rehearsal_odds
from ckpd_fast.training.objective import Anchors
from tests.adapt.oracle import covariance, snapshot
from tests.tiny import pairs, write_classes

SMALL = flatten(load_config("small").model_dump(include={"session", "adapt"}))
RECIPE = SMALL | {"adapt.rank": 4, "adapt.blocks": 1, "session.steps": 10}
RECIPE |= {"session.margin": None}


@pytest.fixture(scope="module")
def base(recipes, tmp_path_factory):
    learner = ckpd.Learner(recipes["prototype"], {"base.steps": 4})
    learner.learn(pairs("abcd", 8))
    learner.save(folder := tmp_path_factory.mktemp("base"))
    return folder


def test_contrast_takes_the_directions_that_only_new_images_use():
    layer, basis = nn.Linear(12, 9), torch.linalg.qr(torch.randn(12, 12)).Q
    old, new = torch.randn(300, 8) @ basis[:8], torch.randn(300, 10) @ basis[:10]
    stats, fresh = (ckpd.calibrate(layer, [x], method="contrast") for x in (old, new))
    b, a = ckpd.decompose(layer, stats, 2, None, method="contrast", new=fresh, damping=1e-3).factors[""]
    assert not b.any() and (old @ a.T).norm() < 1e-3 * (new @ a.T).norm()

    known, wanted = covariance(old, 300), covariance(new, 300)
    known += 1e-3 * known.diagonal().mean() * torch.eye(12)
    ratios = [float(row @ wanted @ row / (row @ known @ row)) for row in a.double()]
    exact = torch.linalg.eigvals(torch.linalg.solve(known, wanted)).real.sort().values[-2:]
    assert ratios == pytest.approx(exact.tolist(), rel=1e-3)
    with pytest.raises(ValueError, match="new: "):
        ckpd.decompose(layer, stats, 2, None, method="contrast")


def test_only_the_last_blocks_change_and_by_the_adapters_rank(base):
    learner = ckpd.Learner.load(base, RECIPE)
    before = snapshot(learner.model.backbone.net)
    layers = learner.learn(pairs("ef", 5))["layers"]
    changes = {key: value - before[key] for key, value in learner.model.backbone.net.state_dict().items()}
    assert {key for key, change in changes.items() if change.any()} == {f"{name}.weight" for name in layers}
    assert layers and all(name.startswith("blocks.1.") for name in layers)
    assert {int(torch.linalg.matrix_rank(changes[f"{name}.weight"], rtol=1e-3)) for name in layers} == {4}


def test_distillation_holds_the_old_images_in_place(base):
    def drift(weight):
        learner = ckpd.Learner.load(base, RECIPE | {"session.distill": weight, "session.steps": 80})
        old = learner.model.memory.images / 255
        before = learner.model.summarise(old)
        learner.learn(pairs("ef", 5))
        return (learner.model.summarise(old) - before).norm()

    assert drift(1000) < drift(0) / 2


def test_blended_whitening_is_that_of_the_blended_covariances():
    head, means = PrototypeHead(PrototypeSettings(shrinkage=0.5), 3), torch.randn(5, 6)
    first, second = (covariance(torch.randn(40, 6) * torch.rand(6), 40) for _ in range(2))
    head.grow(3)
    head.fit(ClassStatistics(means[:3], torch.full((3,), 9), first))
    head.grow(2)
    for _ in range(2):  # a session fits before and after its training, and must count once
        head.fit(ClassStatistics(means, torch.full((5,), 9), second, 0.4))
    blend = 0.6 * first + 0.4 * second
    expected = torch.linalg.inv(blend + 0.5 * blend.diagonal().mean() * torch.eye(6))
    torch.testing.assert_close(head.whitening @ head.whitening.T, expected.float(), rtol=1e-3, atol=1e-4)


def test_freezing_gets_the_new_whitening_too(base):
    learner = ckpd.Learner.load(base, RECIPE | {"adapt.method": "freeze"})
    before = learner.model.head.whitening.clone()
    assert learner.learn(pairs("ef", 5))["steps"] == 0
    assert not torch.allclose(learner.model.head.whitening, before, rtol=0.01)


def test_a_changed_backbone_outdates_what_scoring_kept():
    cache = StageCache(1 << 20, 2, 3)
    cache.put((0, 2), torch.ones(2, 5, 4), torch.ones(2, 8))
    cache.outdate(3)
    assert cache.tokens and not cache.features
    cache.outdate(2)
    assert not cache.tokens


def test_only_exemplars_are_anchored():
    anchors = Anchors(3)
    anchors.add(torch.tensor([7]), torch.eye(2)[1:])
    anchors.add(anchors.lacking(torch.tensor([4, 7])), torch.eye(2)[:1])
    summaries, weights = anchors.of(torch.tensor([7, 0, 5, 4, 9]))
    assert weights.tolist() == [3, 0, 0, 3, 0] and summaries[[0, 3]].tolist() == [[0, 1], [1, 0]]


def test_the_memory_holds_each_classs_own_image_mean_and_scatter(recipes):
    learner, data = ckpd.Learner(recipes["prototype"], {"base.steps": 0}), pairs("abcd", 30)
    learner.learn(data)
    model, pixels = learner.model, torch.stack([pil_to_tensor(image) for image, _ in data]).view(4, 30, 3, 16, 16)
    assert all((own == image).flatten(1).all(1).any() for own, image in zip(pixels, model.memory.images, strict=True))
    summaries = model.summarise(pixels.flatten(0, 1) / 255).view(4, 30, -1)
    scatter = covariance(summaries - summaries.mean(1, keepdim=True), 120)
    damped = scatter + scatter.diagonal().mean() * torch.eye(64)
    torch.testing.assert_close(
        model.head.whitening.T @ damped.float() @ model.head.whitening, torch.eye(64), rtol=0, atol=1e-2
    )
    odds = rehearsal_odds(model, torch.tensor([2]), 4, 0.5)
    assert odds.argmax() == 2 and odds.min() >= 0.125 and odds.sum() == pytest.approx(1)


@pytest.mark.parametrize(("full_memory", "share"), [(2, 1), (8, 0.5)])
def test_a_small_memory_lowers_the_rate(base, monkeypatch, full_memory, share):
    rates, original = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self: rates.append(self.param_groups[0]["lr"]) or original(self)
    )
    ckpd.Learner.load(base, RECIPE | {"session.full_memory": full_memory}).learn(pairs("ef", 2))
    assert max(rates) == pytest.approx(share * SMALL["session.backbone_lr"])


def test_a_stored_model_keeps_its_recipe_until_it_is_given_another(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1/prototype", tmp_path / "model")
    assert ckpd.Learner.load(folder).learn(pairs("x", 1))["kept"] == 1
    learner = ckpd.Learner.load(folder, {"adapt.rank": 2}, recipe="small")
    assert learner.learn(pairs("x", 1))["kept"] == 0
    learner.save(folder)
    assert (
        json.loads((folder / "model.json").read_bytes())["config"]["session"]
        == load_config("small").session.model_dump()
    )


@pytest.mark.parametrize("method", ["ckpd", "freeze", "full"])
def test_folders_as_sessions_score_as_an_uncached_model_does(recipes, dataset, tmp_path, method):
    for name, labels in (("10-late", "z"), ("2-early", "xy")):
        write_classes(tmp_path / "then" / name / "train", labels, 3)
        write_classes(tmp_path / "then" / name / "test", labels, 2, first=50)
    settings = RECIPE | {"base.steps": 2, "adapt.method": method, "session.backbone_lr": 0.05, "session.distill": 0}
    settings |= {"data.root": str(dataset), "data.then": [str(tmp_path / "then")]}
    results = run(load_config(recipes["prototype"], settings), tmp_path / "run")
    assert [session["new_classes"] for session in results["sessions"]] == [list("abcd"), list("xy"), ["z"]]
    held_out = pairs("abcd", 5, first=100) + pairs("xyz", 2, first=50)
    direct = ckpd.Learner.load(tmp_path / "run/model").evaluate(held_out).per_class
    assert results["sessions"][-1]["per_class"] == direct
    rows = tables.over_time(group_runs({"run": json.loads(json.dumps(results))})[0]).rows
    assert [[bool(cell) for cell in row[1:]] for row in rows] == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert float(rows[1][-1]) == (direct["x"] + direct["y"]) / 2


def test_a_class_in_two_sessions_is_refused(recipes, dataset, tmp_path):
    for part in ("train", "test"):
        write_classes(tmp_path / "again" / part, "a", 2)
    settings = {"data.root": str(dataset), "data.then": [str(tmp_path / "again")]}
    with pytest.raises(ValueError, match="'a' is in both the base session and"):
        run(load_config(recipes["prototype"], settings), tmp_path / "run")
