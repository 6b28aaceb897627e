"""An image counts once, and all of a model's images share one scale."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ckpd_fast as ckpd
from ckpd_fast.experiments.run import read_results
from tests.tiny import pairs
from tests.training.test_processes import command

FROZEN = {"base.steps": 0, "session.steps": 0}


@pytest.fixture
def learner(recipes):
    return ckpd.Learner(recipes["prototype"], FROZEN)


def test_images_that_are_given_again_count_once(learner, tmp_path):
    learner.learn(pairs("abc", 3))
    learner.learn(pairs("b", 2, first=3), extend=True)
    learner.forget("a")
    learner.rename("c", "z")
    learner.save(tmp_path)
    learner, before = ckpd.Learner.load(tmp_path), learner.model.state_dict()
    for again in (pairs("b", 2, first=3), pairs("b", 5)[::-1], [(image, "z") for image, _ in pairs("c", 3)]):
        with pytest.warns(UserWarning, match=f"already learned {len(again)} of the {len(again)} images"):
            learner.learn(again, extend=True)
    assert len(learner.sessions) == 2
    torch.testing.assert_close(learner.model.state_dict(), before, rtol=0, atol=0)

    with pytest.warns(UserWarning, match="already learned 5 of the 10 images"):
        record = learner.learn(pairs("a", 3) + pairs("b", 7), extend=True)
    assert record["images"] == 5 and learner.info()["images"] == {"b": 7, "z": 3, "a": 3}
    once = ckpd.Learner.load(tmp_path)
    once.learn(pairs("a", 3) + pairs("b", 2, first=5), extend=True)
    assert learner.model.memory.means.equal(once.model.memory.means)


def test_a_model_without_fingerprints_knows_a_whole_session_again(learner):
    learner.learn(pairs("ab", 3))
    memory = learner.model.memory
    memory.fingerprints, memory.fingerprint_owners = memory.fingerprints[:0], memory.fingerprint_owners[:0]
    with pytest.warns(UserWarning, match="already learned 6 of the 6"):
        learner.learn(pairs("ab", 3), extend=True)


def flat(level, seed=0):
    return (level * np.random.default_rng(seed).uniform(0.9, 1, (16, 16))).astype(np.uint16)


def test_the_first_deep_images_set_a_scale_that_is_stored(learner, tmp_path):
    learner.learn(pairs("ab", 2))
    shades = [(flat(level, seed), name) for name, level in (("bright", 4000), ("dim", 1000)) for seed in range(4)]
    learner.learn(shades)
    learner.learn([(flat(250), "dark")])
    learner.save(tmp_path)
    learner = ckpd.Learner.load(tmp_path)
    assert learner.model.backbone.preprocess.levels == {"integer": [0, 4095]}
    assert [learner.predict(flat(level, 9))[0].label for level in (4000, 1000, 250)] == ["bright", "dim", "dark"]


def test_a_released_model_keeps_scaling_each_image_by_itself(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1/prototype", tmp_path / "model")
    ckpd.Learner.load(folder).save(folder)
    learner, grey = ckpd.Learner.load(folder), np.random.default_rng(0).integers(0, 256, (16, 16))
    deep = (grey * 4095 / 255).round().astype(np.uint16)
    assert learner.predict(deep) == learner.predict(grey.astype(np.uint8))


def test_a_run_scores_on_the_scale_that_it_learns_on(recipes, tmp_path):
    for part in ("train", "test"):
        for name, level in (("a", 4000), ("b", 1000), ("c", 250)):
            (tmp_path / part / name).mkdir(parents=True)
            for seed in range(3):
                Image.fromarray(flat(level, [seed, len(part)])).save(tmp_path / part / name / f"{seed}.png")
    settings = [f"--set={key}={value}" for key, value in (FROZEN | {"data.base_classes": 2}).items()]
    for flags in ([], ["--resume"]):
        assert (
            command("run", recipes["prototype"], "--data", tmp_path, *settings, "--out", tmp_path / "run", *flags) == 0
        )
    assert read_results(tmp_path / "run")["average_accuracy"] == 100
    assert json.loads((tmp_path / "run/model/model.json").read_bytes())["backbone"]["levels"] == {"integer": [0, 4095]}
