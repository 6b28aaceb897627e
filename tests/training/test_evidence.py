"""A later session keeps its update only as far as images that it did not train on speak for it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ckpd_fast as ckpd
from ckpd_fast.config.loading import load_config
from ckpd_fast.data.benchmark import load_benchmark
from ckpd_fast.training import evidence
from ckpd_fast.training.step import Stepper
from tests.adapt.oracle import assert_unchanged, snapshot
from tests.inference.test_confidence import noisy
from tests.tiny import pairs
from tests.training.test_recipe import RECIPE

JUDGED = RECIPE | {"session.margin": "auto", "adapt.blocks": 2, "session.steps": 20, "session.backbone_lr": 2e-3}
JUDGED |= {"session.augment.warp": 0, "session.augment.jitter": 0, "runtime.checkpoint_seconds": 0}

pytestmark = pytest.mark.filterwarnings("ignore:.* no effect")


def faint(labels, count, first=0):
    """Another domain: the class is a faint pattern on some shade of red."""
    colours = np.random.default_rng(first).uniform([150, 0, 0], [200, 50, 50], (len(labels) * count, 3))
    shown = zip(pairs(labels, count, first), colours, strict=True)
    return [(Image.fromarray((np.asarray(x) * 0.1 + colour).astype(np.uint8)), y) for (x, y), colour in shown]


@pytest.fixture(scope="module")
def base(recipes, tmp_path_factory):
    learner = ckpd.Learner(recipes["prototype"], {"base.steps": 20, "session.exemplars": 5})
    learner.learn(noisy("abcdefghijkl", 12))
    learner.save(folder := tmp_path_factory.mktemp("base"))
    return folder


def taught(base, data, **settings):
    learner, events = ckpd.Learner.load(base, JUDGED | settings), []
    learner.learn(data, callback=events.append)
    return learner, " ".join(event.get("text", "") for event in events)


def assert_as_if_frozen(base, learner, data):
    assert learner.sessions[-1]["kept"] == 0 and not learner.sessions[-1]["layers"]
    assert_unchanged(learner.model.backbone, snapshot(ckpd.Learner.load(base).model.backbone))
    frozen = taught(base, data, **{"adapt.method": "freeze"})[0]
    torch.testing.assert_close(learner.model.head.state_dict(), frozen.model.head.state_dict())


def test_more_classes_of_a_familiar_kind_cost_no_steps(base):
    learner, said = taught(base, data := noisy("wxyz", 5))
    assert learner.sessions[-1]["steps"] == 0 and "already knows many images like these" in said
    assert_as_if_frozen(base, learner, data)


def test_they_cost_none_after_a_base_session_without_steps_either(recipes):
    learner = ckpd.Learner(recipes["prototype"], JUDGED | {"base.steps": 0})
    learner.learn(noisy("abcdefghijkl", 12))
    assert learner.learn(noisy("wxyz", 5))["steps"] == 0 and learner.sessions[-1]["familiar"]


@pytest.mark.weights
def test_another_domain_keeps_an_update_that_helps(tmp_path):
    """On real weights: a model of photographs learns five digits."""
    benchmark = load_benchmark(load_config("demo").data, 0)
    photos, digits, held_out = (
        [(s.picture(), s.label) for s in part] for part in (*benchmark.sessions[:2], benchmark.held_out[1])
    )
    (learner := ckpd.Learner("demo")).learn(photos)
    learner.save(tmp_path)
    (frozen := ckpd.Learner.load(tmp_path, {"adapt.method": "freeze"})).learn(digits)
    record, accuracy = learner.learn(digits), learner.evaluate(held_out).accuracy
    assert record["kept"] > 0 and accuracy > frozen.evaluate(held_out).accuracy
    assert record["expected_accuracy"] == pytest.approx(accuracy, abs=15)


@pytest.mark.parametrize("method", ["contrast", "ckpd", "full"])
def test_an_update_that_harms_is_given_up(base, method):
    data = faint("wxyz", 15)
    learner, said = taught(base, data, **{"adapt.method": method, "session.backbone_lr": 3})
    assert learner.sessions[-1]["steps"] and "did not help" in said
    assert_as_if_frozen(base, learner, data)


def test_a_session_without_gain_stops_halfway(base, monkeypatch):
    monkeypatch.setattr(evidence.Trial, "may_gain", lambda _: False)
    learner, _ = taught(base, data := faint("wxyz", 5))
    assert learner.sessions[-1]["steps"] == 10
    assert_as_if_frozen(base, learner, data)


def test_a_part_of_the_update_is_that_share_of_the_change(base, monkeypatch):
    def change(share):
        monkeypatch.setattr(evidence.Trial, "verdict", lambda *_: evidence.Verdict(share, ""))
        weights = taught(base, faint("wxyz", 5))[0].model.backbone.state_dict()
        return torch.cat([(weights[key] - value).flatten() for key, value in before.items()])

    before = snapshot(ckpd.Learner.load(base).model.backbone)
    monkeypatch.setattr(evidence.Trial, "may_gain", lambda _: True)
    whole = change(1.0)
    assert whole.norm() > 0.01
    torch.testing.assert_close(change(0.25), whole / 4, rtol=0, atol=1e-6)


def test_judged_images_and_their_copies_are_in_no_batch(base, monkeypatch):
    trials, seen, step, spare = [], set(), Stepper.__call__, evidence.Trial.spare_exemplars
    monkeypatch.setattr(evidence.Trial, "spare_exemplars", lambda *given: trials.append(given[0]) or spare(*given))
    monkeypatch.setattr(Stepper, "__call__", lambda *given: seen.update(given[1].items.tolist()) or step(*given))
    taught(base, [pair for pair in faint("wxyz", 5) for _ in range(2)])
    new, old = trials[0]._new.tolist(), trials[0]._old.tolist()
    assert len(new) == 4 and len(old) == 12 and len(seen) > 32
    assert seen.isdisjoint([*new, *(number ^ 1 for number in new), *old])


def test_single_images_change_no_weight(base):
    learner, said = taught(base, data := faint("stuvwxyz", 1))
    assert "no class has an image to spare" in said
    assert_as_if_frozen(base, learner, data)


def test_two_images_a_class_are_enough_for_a_trial(base, monkeypatch):
    held, obstacle = [], evidence.Trial.obstacle
    monkeypatch.setattr(evidence, "is_familiar", lambda *_: False)
    monkeypatch.setattr(evidence.Trial, "obstacle", lambda trial: held.append(len(trial.held_out)) or obstacle(trial))
    assert "no class has an image to spare" not in taught(base, faint("yz", 2))[1] and held == [1]


@pytest.mark.parametrize("killed", [5, 11, 15])
def test_it_resumes_to_the_same_model_on_either_side_of_the_first_look(base, tmp_path, killed):
    def kill(event):
        if event.get("step") == killed:
            raise InterruptedError

    whole, broken = taught(base, data := faint("wxyz", 15))[0], ckpd.Learner.load(base, JUDGED)
    with pytest.raises(InterruptedError):
        broken.learn(data, checkpoint=tmp_path / "checkpoint", callback=kill)
    broken.learn(data, checkpoint=tmp_path / "checkpoint", resume=True)
    torch.testing.assert_close(broken.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_model_that_was_stored_with_thresholds_now_decides_by_evidence(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/0.2.0/model", tmp_path / "model")
    manifest = json.loads((folder / "model.json").read_bytes())
    manifest["config"]["session"]["margin"] = 0.18
    (folder / "model.json").write_text(json.dumps(manifest))
    config = ckpd.Learner.load(folder)._state.config
    assert (config.session.margin, config.session.full_memory) == ("auto", 1)
    assert (config.adapt.method, config.adapt.fixed_a) == ("contrast", None)
