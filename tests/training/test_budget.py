"""The time budget chooses the backbone, the image size and the amount of training."""

import tomllib

import pytest
from PIL import Image

import ckpd_fast as ckpd
from ckpd_fast import budget, state
from ckpd_fast.budget import BASE, SMALL
from ckpd_fast.config.loading import load_config
from ckpd_fast.config.names import PRESETS
from ckpd_fast.config.trees import flatten
from ckpd_fast.data.decoding import Sample
from ckpd_fast.models import load_backbone
from ckpd_fast.training import base
from ckpd_fast.training.step import Stepper
from tests.tiny import pairs


@pytest.mark.parametrize(
    ("side", "classes", "each", "settings", "chosen"),
    [
        (400, 3, 10, {}, (BASE, 224)),
        (400, 15, 12, {}, (BASE, 224)),
        (400, 40, 15, {}, (BASE, 168)),
        (400, 100, 100, {}, (SMALL, 224)),
        (400, 40, 15, {"base.minutes": 10}, (BASE, 224)),
        (400, 40, 15, {"base.minutes": 0.5}, (SMALL, 112)),
        (400, 40, 15, {"backbone.image_size": 224}, (SMALL, 224)),
        (400, 15, 12, {"backbone.name": "timm:mine"}, ("timm:mine", 224)),
        (32, 6, 20, {}, (SMALL, 112)),
        (32, 60, 150, {"base.minutes": 30}, (BASE, 112)),
    ],
)
def test_the_choice(side, classes, each, settings, chosen):
    image = Image.new("RGB", (side, side))
    samples = [Sample(image, str(label), "") for label in range(classes) for _ in range(each)]
    assert budget.choose(load_config("small", settings), samples) == chosen


def test_the_choice_is_said_and_stored(backbone_folder, monkeypatch, tmp_path):
    def tiny(name, size, pretrained):
        asked.append((name, size))
        return load_backbone(f"timm:local-dir:{backbone_folder}", 16)

    asked, events = [], []
    monkeypatch.setattr(state, "load_backbone", tiny)
    learner = ckpd.Learner("small", {"base.steps": 1})
    learner.learn([(image.resize((300, 300)), label) for image, label in pairs("ab", 3)], callback=events.append)
    assert asked[-1] == (BASE, 224) and any("images a second" in event.get("text", "") for event in events)
    learner.save(tmp_path)
    asked.clear()
    ckpd.Learner.load(tmp_path).learn(pairs("c", 3))
    assert not asked


def test_the_minutes_decide_the_steps_and_only_repeats_are_augmented(recipes, monkeypatch):
    def trained(minutes):
        settings = {"base.steps": "auto", "base.minutes": minutes / 60, "base.augment.crop": 0.5}
        return ckpd.Learner(recipes["prototype"], settings).learn(pairs("abcd", 16))["steps"], crops.pop()

    crops, step = set(), Stepper.__call__
    monkeypatch.setattr(budget.Shape, "forward", lambda *_: 0.01)
    monkeypatch.setattr(
        Stepper, "__call__", lambda self, *rest: crops.add(self._schedule.augment.crop) or step(self, *rest)
    )
    # Scoring the images twice takes 1.28 s, and each step 0.456 s.
    assert [trained(seconds) for seconds in (3, 10, 1000)] == [(4, 1), (20, 0.5), (80, 0.5)]


@pytest.mark.parametrize(("images", "steps", "batch", "gain"), [(1600, 100, 16, 1), (15360, 480, 32, 0.5**0.5)])
def test_a_long_training_has_lower_rates_and_keeps_all_augmentation_but_crops(monkeypatch, images, steps, batch, gain):
    monkeypatch.setattr(budget, "training_images", lambda *_: images)
    given = load_config("small", {"base.augment.flip": True}).base
    planned, count = base._planned(given, None, [images])
    assert (count, planned.batch, planned.augment.flip, planned.augment.crop) == (steps, batch, True, 1)
    assert (planned.lr, planned.backbone_lr) == pytest.approx((gain * given.lr, gain * given.backbone_lr))


def test_the_default_recipe_stays_short():
    assert len(flatten(tomllib.loads((PRESETS / "small.toml").read_text()))) <= 40
