"""Probabilities, the unknown threshold and the confusable pairs, against images that the model never saw."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ckpd_fast as ckpd
from ckpd_fast.inference import confidence, unseen
from tests.tiny import pairs, picture

V1 = Path(__file__).parents[1] / "stored/v1"
FROZEN = {"base.steps": 0, "adapt.method": "freeze"}
CLASSES = "abcdefghijklmnop"


def noisy(labels, count, first=0, level=35):
    def blurred(label, index):
        noise = np.random.default_rng([index, 1, *label.encode()]).normal(0, level, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
        return Image.fromarray((np.asarray(picture(label, index)) + noise).clip(0, 255).astype(np.uint8))

    return [(blurred(label, index), label) for label in labels for index in range(first, first + count)]


def taught(recipe, *sessions, **settings):
    learner = ckpd.Learner(recipe, settings)
    for data in sessions:
        learner.learn(data)
    return learner


def judged(learner, data):
    """The share that gets a label, and the mean probability less the accuracy."""
    images = [image for image, _ in data]
    answers = learner.predict(images, probability=True)
    right = np.mean([answer.label == label for answer, (_, label) in zip(answers, data, strict=True)])
    labelled = np.mean([bool(answer.label) for answer in learner.predict(images, unknown=True)])
    return labelled, np.mean([answer.probability for answer in answers]) - right


@pytest.fixture(scope="module")
def held_out():
    return noisy(CLASSES, 25, first=100)


@pytest.mark.parametrize("size", [3, 10, 40])
@pytest.mark.parametrize("head", ["prototype", "simplecil", "fecam", "ranpac"])
def test_confidence_holds_at_every_size(recipes, held_out, head, size):
    width = {"rival.width": 200} if head == "ranpac" else {}
    labelled, gap = judged(taught(recipes["prototype"], noisy(CLASSES, size), head=head, **FROZEN, **width), held_out)
    # Two standard errors of what 16 × size images can tell.
    assert 0.88 <= labelled <= 0.995 and abs(gap) < 0.03 + 1 / np.sqrt(16 * size)


def test_confidence_holds_for_a_backbone_that_has_learned_its_images_by_heart(recipes, held_out):
    settings = {"base.blocks": 2, "base.optimizer": "adamw", "base.lr": 2e-3, "base.steps": 100}
    learner = taught(recipes["prototype"], data := noisy(CLASSES, 5), **settings)
    assert learner.evaluate(data).accuracy > learner.evaluate(held_out).accuracy + 15
    labelled, gap = judged(learner, held_out)
    assert labelled >= 0.88 and abs(gap) < 0.15


def test_later_classes_leave_the_first_ones_their_temperature(recipes, held_out):
    settings = {"base.blocks": 2, "base.optimizer": "adamw", "base.lr": 2e-3, "base.steps": 100}
    learner = taught(recipes["prototype"], noisy("abcdefgh", 8), **settings, **{"adapt.method": "freeze"})
    first = learner.sessions[0]["confidence"]
    for labels in ("ijkl", "mnop"):
        learner.learn(noisy(labels, 5))
    now = learner.sessions[0]["confidence"]
    assert now["temperature"] == first["temperature"] and now["threshold"] != first["threshold"]
    # Two standard errors of what the 104 images can tell.
    assert abs(judged(learner, held_out)[1]) < 0.03 + 1 / np.sqrt(104)


def test_a_trained_head_is_judged_on_images_kept_out_of_training(recipes, held_out):
    learner = taught(recipes["etf"], noisy(CLASSES, 30), **{"base.hold_out": 0.3, "etf.vertices": 16})
    assert learner.sessions[0]["confidence"]["images"] == 16 * 9 and set(learner.info()["images"].values()) == {30}
    labelled, gap = judged(learner, held_out)
    assert 0.88 <= labelled <= 0.995 and abs(gap) < 0.1


@pytest.mark.parametrize("first", ["a", "ab", "abcdef"])
def test_the_first_classes_keep_their_labels_as_others_join(recipes, first):
    sessions = noisy(first, 20), noisy("ghij", 6), noisy("klmn", 6)
    learner = taught(recipes["prototype"], *sessions, **FROZEN, **{"prototype.recentre": True, "session.whiten": 1})
    assert judged(learner, noisy(first, 60, first=100))[0] >= 0.88


def test_holding_out_spares_small_sessions_and_each_class_s_last_image():
    labels = torch.repeat_interleave(torch.tensor([1, 2, 4000, 4000]))
    assert labels[unseen.hold_out(labels, 1.0, True, 0)].bincount().tolist()[:2] == [0, 1]
    assert len(unseen.hold_out(labels, 0.05, True, 0)) == 300
    assert len(unseen.hold_out(labels[:500], 0.05, True, 0)) == 0 < len(unseen.hold_out(labels[:500], 0.05, False, 0))


def test_copies_of_an_image_do_not_vouch_for_it(recipes, held_out):
    labelled, gap = judged(taught(recipes["prototype"], 3 * noisy(CLASSES, 4), **FROZEN), held_out)
    assert labelled >= 0.88 and abs(gap) < 0.15


def test_too_few_images_and_stored_models_are_said_with_the_remedy(recipes, tmp_path):
    stored = ckpd.Learner.load(shutil.copytree(V1 / "prototype", tmp_path / "model"))
    for learner, reason in (
        (
            taught(recipes["prototype"], pairs("ab", 3), **FROZEN),
            "of a, b are rough, because they rest on too few images",
        ),
        (taught(recipes["prototype"], pairs("ab", 1), **FROZEN), "can be far off"),
        (stored, "can be far off"),
    ):
        with pytest.warns(UserWarning, match=f"{reason}.*ckpd fit-confidence"):
            assert 0 < learner.predict(picture("a", 9), probability=True)[0].probability <= 1


@pytest.mark.filterwarnings("error:.*fit-confidence")
def test_enough_images_give_no_warning_and_the_fit_is_stored(recipes, tmp_path):
    learner, image = taught(recipes["prototype"], pairs("abcd", 8), pairs("efgh", 5), **FROZEN), picture("e", 9)
    learner.save(tmp_path)
    answers = [model.predict(image, 8, probability=True, unknown=True) for model in (learner, learner.load(tmp_path))]
    assert answers[0] == answers[1] and sum(answer.probability for answer in answers[0]) == pytest.approx(1)


def test_the_threshold_is_the_quantile_that_was_asked_for():
    scores = torch.stack([torch.rand(4000).square(), torch.full((4000,), -1.0)], 1)
    fit = confidence.fit_to(scores[:2000], torch.zeros(2000).long(), 0.8, confidence.HELD_OUT, [])
    assert float((scores[2000:, 0] >= fit.threshold).float().mean()) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("together", [False, True])
def test_look_alikes_are_named_in_both_directions(recipes, together):
    """Among the classes of one session, and between a new class and an old one."""
    twins, others = [(image, "twin") for image, _ in pairs("b", 8, first=50)], pairs("abde", 12)
    sessions = [others + twins] if together else [others, twins]
    shares = {
        (pair["class"], pair["with"]): pair["share"]
        for pair in taught(recipes["prototype"], *sessions, **FROZEN).sessions[-1]["confusable"]
    }
    assert set(shares) == {("twin", "b"), ("b", "twin")} and min(shares.values()) > 0.25


def test_the_forecast_for_old_classes_is_near_the_mistakes_that_follow(recipes):
    """With fewer images than features, the whitening makes stored images score far higher than new ones do."""
    settings = FROZEN | {"prototype.shrinkage": 0.01}
    like_b = [(Image.blend(b, z, 0.5), "z") for (b, _), (z, _) in zip(noisy("b", 5, 50), noisy("z", 5), strict=True)]
    learner = taught(recipes["prototype"], noisy("abcdef", 6), like_b, **settings)
    confusion = learner.evaluate(noisy("abcdef", 50, first=100)).confusion
    forecast = {pair["class"]: pair["share"] for pair in learner.sessions[-1]["confusable"] if pair["with"] == "z"}
    assert all(abs(forecast.get(name, 0) - row.get("z", 0) / 50) < 0.2 for name, row in confusion.items())


def test_embed_gives_what_the_head_scores(recipes):
    learner, images = taught(recipes["prototype"], pairs("abc", 4), **FROZEN), [picture(name, 9) for name in "cab"]
    features = learner.embed(images)
    best = learner.model.head(features).amax(1)
    assert best.tolist() == pytest.approx([answer.score for answer in learner.predict(images)], abs=1e-6)
    torch.testing.assert_close(learner.embed(images[1]), features[1:2])
    assert features.shape == (3, 64) and learner.embed([]).shape == (0, 64)
    assert ckpd.Learner.load(V1 / "etf").embed(images).ndim == 2
    with pytest.raises(ValueError, match="cannot read the image #1"):
        learner.embed([images[0], b"junk"])


def test_an_export_gives_the_probabilities_and_labels_of_predict(recipes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = FROZEN | {"head": "ranpac", "rival.width": 300}
    learner = taught(recipes["prototype"], pairs("abcd", 8), pairs("efgh", 5), **settings)
    learner.export(tmp_path / "out", onnx=True)
    images = torch.stack([torch.tensor(np.array(picture(name, 9))).permute(2, 0, 1) for name in "aehuvwxyz"]) / 255
    answers = learner.predict(images, probability=True, unknown=True)
    assert {bool(answer.label) for answer in answers} == {False, True}

    program = torch.export.load(tmp_path / "out/classifier.pt2")
    scores = program.module()(images).detach()
    assert program.state_dict["head.gram"].numel() == 0 < learner.model.head.gram.numel()
    numbers = json.loads((tmp_path / "out/classifier.json").read_bytes())["confidence"]
    temperatures, thresholds = (torch.tensor(numbers[key])[scores.argmax(1)] for key in ("temperatures", "thresholds"))
    for probabilities, known in (
        torch.export.load(tmp_path / "out/confidence.pt2").module()(scores),
        onnxruntime.InferenceSession(tmp_path / "out/confidence.onnx").run(None, {"scores": scores.numpy()}),
        ((temperatures[:, None] * scores).softmax(1), scores.amax(1) >= thresholds),
    ):
        assert known.tolist() == [bool(answer.label) for answer in answers]
        assert np.asarray(probabilities).max(1) == pytest.approx([answer.probability for answer in answers], abs=1e-3)


def test_a_stored_model_scores_in_int8_only_if_its_owner_asks(tmp_path):
    folder, images = shutil.copytree(V1 / "prototype", tmp_path / "model"), [picture(name, 9) for name in "abc"]
    exact = ckpd.Learner.load(folder).embed(images)
    learner = ckpd.Learner.load(folder, {"runtime.eval_precision": "int8"})
    quantised = learner.embed(images)
    assert not quantised.equal(exact) and torch.cosine_similarity(quantised, exact).min() > 0.99
    assert ckpd.Learner.load(folder).embed(images).equal(exact)
    learner.save(folder)
    assert ckpd.Learner.load(folder).embed(images).equal(quantised)
    assert ckpd.Learner.load(folder, {"runtime.eval_precision": "fp32"}).embed(images).equal(exact)
