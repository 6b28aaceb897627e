"""Work that an earlier release began goes on under today's presets, and ends as it would have then."""

import json
import shutil
from pathlib import Path

import pytest

import ckpd_fast as ckpd
from ckpd_fast.training import evidence
from ckpd_fast.training.step import Stepper
from tests.tiny import pairs, picture
from tests.training.test_processes import command

STORED = Path(__file__).parent
ANSWERS = json.loads((STORED / "0.2.0/answers.json").read_bytes())
RUN = ["run", "small", "--data=data", "--set=data.base_classes=2", "--set=data.way=2", "--set=data.shot=3"]

pytestmark = pytest.mark.filterwarnings("ignore:.* no effect")


def test_a_base_session_of_0_1(tmp_path):
    stored = json.loads((STORED / "v1-stopped/small.json").read_bytes())
    checkpoint, events = shutil.copy(STORED / "v1-stopped/small.safetensors", tmp_path), []
    learner = ckpd.Learner("small", stored["settings"])
    with pytest.raises(ValueError, match="an earlier release began it with other images"):
        learner.learn(pairs("abc", 3), checkpoint=checkpoint, resume=True)
    learner.learn(pairs("abc", 4), callback=events.append, checkpoint=checkpoint, resume=True)
    assert [event["step"] for event in events if event["kind"] == "step"] == [4]
    scores = [answer.score for answer in learner.predict([image for image, _ in pairs("abc", 1, 50)], 3)]
    assert scores == pytest.approx(stored["scores"], abs=1e-3)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """What 0.2.0 stored, beside its images. They are wider than high, so a model that lost its crop would differ."""
    monkeypatch.chdir(shutil.copytree(STORED / "0.2.0", tmp_path / "copy"))
    for folder, labels, indices in (
        ("data/train", "abcd", range(6)),
        ("data/test", "abcd", (50, 51)),
        ("new", "xy", range(3)),
        ("many", "wxyz", range(5)),
    ):
        for label in labels:
            Path(folder, label).mkdir(parents=True)
            for index in indices:
                picture(label, index).resize((24, 16), 0).save(Path(folder, label, f"{index}.png"))


def scores(model):
    return [answer.score for answer in ckpd.Learner.load(model).predict("data/test/a", 9)]


@pytest.mark.parametrize(
    ("words", "model", "answer", "left"),
    [
        (["train", "data/train", *ANSWERS["flags"], "--out=stopped-train"], "stopped-train", "train", 2),
        (["learn", "stopped-learn", "new"], "stopped-learn", "learn", 2),
        ([*RUN, *ANSWERS["flags"], "--out=stopped-run-base"], "stopped-run-base/model", "run", 6),
        ([*RUN, *ANSWERS["flags"], "--out=stopped-run-later"], "stopped-run-later/model", "run", 2),
        (["learn", "model", "new"], "model", "learn", 0),
    ],
)
def test_the_commands_of_0_2(released, monkeypatch, words, model, answer, left):
    steps, step = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda *arguments: steps.append(1) or step(*arguments))
    assert command(*words, "--resume") == command(*words, "--resume") == 0 and len(steps) == left
    assert scores(model) == pytest.approx(ANSWERS[answer], abs=1e-3)


@pytest.mark.parametrize(("obstacle", "left"), [(None, 2), (evidence.SEPARATED, 0)])
def test_a_session_that_a_threshold_began_is_now_judged_by_evidence(released, monkeypatch, obstacle, left):
    steps, step = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda *arguments: steps.append(1) or step(*arguments))
    monkeypatch.setattr(evidence.Trial, "obstacle", lambda _: obstacle)
    monkeypatch.setattr(evidence.Trial, "may_gain", lambda _: True)
    assert command("learn", "stopped-by-margin", "many", "--resume") == 0 and len(steps) == left
    learner = ckpd.Learner.load("stopped-by-margin")
    assert learner.classes == list("abcdwxyz") and learner.evaluate("many").accuracy > 90
    assert not Path("stopped-by-margin/checkpoint.safetensors").exists()


def test_a_model_of_0_2_keeps_its_preprocessing_and_knows_copies_of_its_images(released):
    assert scores("model") == pytest.approx(ANSWERS["learn"], abs=1e-4)
    prepare = ckpd.Learner.load("model").model.backbone.preprocess
    assert (prepare.crop_fraction, prepare.grey_backdrop) == (1, False)
    for path in Path("data/train").rglob("*.png"):
        picture(path.parent.name, int(path.stem)).resize((24, 16), 0).resize((72, 48)).save(path)
    assert "not held out" in command("fit-confidence", "model", "data/train")
