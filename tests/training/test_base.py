"""The base session's adapters, dropped patches, early end, image size and exemplars."""

import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor

import ckpd_fast as ckpd
from ckpd_fast.config.schema import Schedule
from ckpd_fast.data.folders import labelled
from ckpd_fast.training import base, session
from ckpd_fast.training.loop import Pace
from ckpd_fast.training.request import Request
from ckpd_fast.training.views import Views
from tests.adapt.oracle import snapshot
from tests.tiny import pairs

ADAPTERS = {"base.method": "ckpd", "base.rank": 3, "base.blocks": 2, "base.steps": 4, "base.optimizer": "adamw"}


@pytest.mark.parametrize("method", ["ckpd", "lora"])
def test_adapters_change_only_the_blocks_weights_and_by_their_rank(recipes, method):
    learner = ckpd.Learner(recipes["prototype"], ADAPTERS | {"base.method": method})
    before = snapshot(learner.model.backbone.net)
    layers = learner.learn(pairs("abcd", 8))["layers"]
    changes = {key: value - before[key] for key, value in learner.model.backbone.net.state_dict().items()}
    assert len(layers) == 8
    assert {key for key, change in changes.items() if change.any()} == {f"{name}.weight" for name in layers}
    assert {int(torch.linalg.matrix_rank(changes[f"{name}.weight"], rtol=1e-3)) for name in layers} <= {1, 2, 3}


@pytest.mark.parametrize("settings", [ADAPTERS, {"base.blocks": 2}, {"base.blocks": 1}])
def test_patches_are_dropped_until_the_last_steps(recipes, settings):
    dropping = {"base.steps": 4, "base.drop_patches": 0.75, "base.drop_until": 0.75}
    learner, tokens = ckpd.Learner(recipes["prototype"], settings | dropping), []
    learner.model.backbone.blocks[-1].register_forward_pre_hook(
        lambda _, x: tokens.append(x[0].shape[1]) if torch.is_grad_enabled() and x[0].shape[0] > 1 else None
    )
    learner.learn(pairs("abcd", 8))
    assert tokens == [5, 5, 5, 17]


@pytest.mark.parametrize(
    ("optimizer", "epochs", "batch", "gain"),
    [("adamw", 0.5, 4, 1), ("adamw", 1, 8, 2**0.5), ("adamw", 3, 16, 2), ("sgd", 3, 16, 4)],
)
def test_many_images_widen_the_batch_before_they_add_steps(recipes, optimizer, epochs, batch, gain):
    common = ADAPTERS | {"base.optimizer": optimizer, "base.epochs": epochs, "base.drop_patches": 0.5}
    grown, fixed = (
        ckpd.Learner(recipes["prototype"], common | {f"base.{key}": value for key, value in own.items()})
        for own in (
            {"batch": 4, "max_batch": 16, "lr": 0.01, "backbone_lr": 0.002},
            {"batch": batch, "lr": 0.01 * gain, "backbone_lr": 0.002 * gain},
        )
    )
    assert grown.learn(pairs("abcd", 8))["steps"] == fixed.learn(pairs("abcd", 8))["steps"]
    torch.testing.assert_close(grown.model.backbone.state_dict(), fixed.model.backbone.state_dict())


def test_a_low_loss_runs_through_the_rest_of_the_schedule():
    pace = Pace(200, Schedule(stop_loss=0.1, warmup=0))
    for done in range(1, 41):
        pace.see(done, 1 if done <= 25 else 0)
    plain = Pace(200, Schedule(warmup=0))
    assert pace.steps == 60 and plain.steps == 200
    assert [pace.lr_scale(step) for step in (39, 40, 50)] == [plain.lr_scale(step) for step in (39, 40, 120)]


@pytest.mark.parametrize("killed", [7, 15])
def test_a_session_that_ends_early_resumes_to_the_same_model(recipes, tmp_path, killed):
    settings = ADAPTERS | {"base.steps": 80, "base.stop_loss": 100, "base.drop_patches": 0.5}
    settings |= {"runtime.checkpoint_seconds": 0}
    whole, broken = (ckpd.Learner(recipes["prototype"], settings) for _ in range(2))
    assert whole.learn(pairs("abcd", 4))["steps"] == 20

    def kill(event):
        if event.get("step") == killed:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        broken.learn(pairs("abcd", 4), checkpoint=tmp_path / "checkpoint", callback=kill)
    broken.learn(pairs("abcd", 4), checkpoint=tmp_path / "checkpoint", resume=True)
    torch.testing.assert_close(broken.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("side", "chosen"), [(32, 112), (400, 224)])
def test_the_image_size_suits_the_first_images_and_then_stays(tmp_path, side, chosen):
    settings = {"backbone": {"name": "timm:test_vit", "pretrained": False, "image_size": "auto"}}
    learner, events = ckpd.Learner("baseline", settings), []
    record = learner.learn([(x.resize((side, 2 * side)), y) for x, y in pairs("ab", 2)], callback=events.append)
    assert record["image_size"] == chosen and any(f"{chosen} pixels" in event.get("text", "") for event in events)
    learner.save(tmp_path)
    assert ckpd.Learner.load(tmp_path).learn(pairs("c", 2))["image_size"] == chosen


def owners_of_exemplars(learner, data):
    memory = learner.model.memory
    labels = {pil_to_tensor(image).numpy().tobytes(): label for image, label in data}
    pixels = [image.numpy().tobytes() for image in torch.cat([memory.images, memory.extra_images])]
    owners = learner.classes + [learner.classes[number] for number in memory.extra_owners]
    assert len(set(pixels)) == len(pixels) and [labels[image] for image in pixels] == owners
    return "".join(sorted(owners))


def test_exemplars_are_distinct_images_of_their_class_within_the_budget(recipes, tmp_path):
    data = pairs("ab", 5) + pairs("c", 2) + pairs("d", 5)
    learner = ckpd.Learner(recipes["prototype"], {"base.steps": 0, "session.steps": 1, "session.exemplars": 3})
    learner.learn(data[:12])
    learner.forget("a")
    learner.save(tmp_path)
    assert owners_of_exemplars(ckpd.Learner.load(tmp_path), data) == "bbbcc"
    learner.learn(data[12:])
    assert owners_of_exemplars(learner, data) == "bbbccddd"
    learner = ckpd.Learner.load(tmp_path, {"session.exemplars_mb": 0})
    learner.learn(data[12:])
    assert owners_of_exemplars(learner, data) == "bcd"


def test_lent_images_move_the_old_means_with_the_backbone(recipes):
    learner = ckpd.Learner(recipes["prototype"], {"base.steps": 0, "session.backbone_lr": 0.05, "session.replay": 4})
    learner.learn(old := pairs("abcd", 6))
    state = session.run_session(learner._state, Request(labelled(pairs("ef", 4)), rehearse=labelled(old)))
    model = state.classifier
    fresh = model.summarise(torch.stack([pil_to_tensor(image) for image, _ in old]) / 255).view(4, 6, -1).mean(1)
    assert (learner.model.memory.means - fresh).abs().max() > 1e-3
    torch.testing.assert_close(model.memory.means[:4], fresh, rtol=0, atol=1e-5)
    assert model.memory.counts.tolist() == [6, 6, 6, 6, 4, 4] and not len(model.memory.extra_images)


def test_a_refitted_head_is_the_one_that_the_other_images_give(recipes, monkeypatch):
    outcomes, run = [], base.run
    monkeypatch.setattr(base, "run", lambda *arguments: outcomes.append(run(*arguments)) or outcomes[-1])
    data, (whole, part) = pairs("abc", 5), (ckpd.Learner(recipes["prototype"], {"base.steps": 0}) for _ in range(2))
    whole.learn(data)
    part.learn(data[1:-2])
    fitted = outcomes[0].fitted
    scores = fitted.refit(torch.tensor([0, 13, 14]))(fitted.features)
    torch.testing.assert_close(scores, part.model.head(fitted.features), rtol=0, atol=1e-4)
    assert (scores - whole.model.head(fitted.features)).abs().max() > 1e-2


LARGE = ADAPTERS | {"base.steps": 20, "base.batch": 8, "base.remember": 6, "base.start_images": 1}


def test_the_last_steps_spare_a_pass_over_large_classes(recipes, monkeypatch):
    outcomes, scored, run, data = [], [], base.run, pairs("abcd", 40)
    monkeypatch.setattr(base, "run", lambda *arguments: outcomes.append(run(*arguments)) or outcomes[-1])
    monkeypatch.setattr(Views, "features", lambda *given, f=Views.features: scored.append(len(given[1])) or f(*given))
    learner = ckpd.Learner(recipes["prototype"], LARGE | {"base.drop_patches": 0.5})
    images = torch.stack([pil_to_tensor(image) for image, _ in data]) / 255
    untrained = learner.model.summarise(images)
    learner.learn(data)
    fitted = outcomes[0].fitted
    # Three steps of eight images have seen all patches.
    assert len(fitted.images.unique()) == len(fitted.images) == 24 + scored[-1]
    assert fitted.labels.bincount().min() >= 6 and scored[-1] < 8
    trained = learner.model.summarise(images)[fitted.images]
    assert (fitted.features - trained).norm() < 0.05 * (untrained[fitted.images] - trained).norm()


@pytest.mark.parametrize("killed", [17, 19])
def test_a_session_that_is_killed_in_its_last_steps_resumes_to_the_same_model(recipes, tmp_path, killed):
    def kill(event):
        if event.get("step") == killed:
            raise InterruptedError

    whole, broken = (ckpd.Learner(recipes["prototype"], LARGE | {"runtime.checkpoint_seconds": 0}) for _ in range(2))
    whole.learn(data := pairs("abcd", 40))
    with pytest.raises(InterruptedError):
        broken.learn(data, checkpoint=tmp_path / "checkpoint", callback=kill)
    broken.learn(data, checkpoint=tmp_path / "checkpoint", resume=True)
    torch.testing.assert_close(broken.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
