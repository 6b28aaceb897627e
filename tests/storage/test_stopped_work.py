"""What commands do with a folder in which another was killed, or which another has edited."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast import files
from ckpd_fast.config import loading
from ckpd_fast.experiments.run import read_results
from ckpd_fast.storage import model_folder
from tests.storage.test_lost_work import QUICK, contents, data, interrupt, run, train  # noqa: F401
from tests.tiny import pairs, write_classes
from tests.training.test_processes import OFTEN, command, weights

# ruff: noqa: F811


def names(folder):
    return sorted(path.name.partition("-")[0] for path in folder.iterdir() if path.name != ".lock")


@pytest.fixture
def snapshot(monkeypatch, tmp_path):
    """Copy a folder as a kill would leave it, just after a file of some name is put in place there."""

    def after(name, folder):
        replace = Path.replace

        def copying(self, target):
            replace(self, target)
            if target == folder / name and not (tmp_path / "killed").exists():
                shutil.copytree(folder, tmp_path / "killed")

        monkeypatch.setattr(Path, "replace", copying)
        return tmp_path / "killed"

    return after


@pytest.mark.parametrize("forgotten", ["ab", "abc"])
@pytest.mark.parametrize("head", ["prototype", "etf", "fecam", "ranpac"])
def test_forgetting_then_reloading_keeps_the_scores(recipes, tmp_path, head, forgotten):
    settings = {"head": head, "base.steps": 1, "session.steps": 1} | ({"rival.width": 64} if head == "ranpac" else {})
    learner = ckpd.Learner(recipes.get(head, recipes["prototype"]), settings)
    learner.learn(pairs("abc", 3))
    learner.learn(pairs("defg", 3) + pairs("h", 2))
    learner.forget(list(forgotten))
    learner.save(tmp_path)
    x = torch.rand(4, 3, 16, 16)
    assert ckpd.Learner.load(tmp_path).model(x).equal(learner.model(x))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (["forget", "b"], "`forget`, and lacks 'b'"),
        (["rename", "b", "z"], "`rename`: 'b' is now 'z'"),
        (["learn", "NEW"], "a session on 'x'"),
        (["learn", "MORE", "--extend"], "a session on 'a'"),
        (["train"], "a model of 1 sessions"),
        (["delete"], "is missing"),
    ],
)
def test_a_run_does_not_resume_from_an_edited_model(run, recipes, data, tmp_path, interrupt, edit, named):
    model = tmp_path / "run/model"
    interrupt(4)
    assert "stopped" in run()
    folders = {"NEW": write_classes(tmp_path / "new", "x", 2), "MORE": write_classes(tmp_path / "more", "a", 2, 50)}
    if edit == ["delete"]:
        shutil.rmtree(model)
    elif edit == ["train"]:
        flags = ["--preset", recipes["prototype"], *QUICK, "--out", model, "--overwrite"]
        assert command("train", data / "train", *flags) == 0
    else:
        assert command(edit[0], model, *(folders.get(word, word) for word in edit[1:])) == 0
    before = contents(tmp_path / "run")
    assert named in run("--resume")
    assert contents(tmp_path / "run") == before


def test_a_complete_run_stays_complete_when_its_model_lives_on(run, tmp_path):
    assert run() == command("forget", tmp_path / "run/model", "a") == 0
    assert command("learn", tmp_path / "run/model", write_classes(tmp_path / "new", "x", 2)) == 0
    before = read_results(tmp_path / "run")
    assert run("--resume") == 0 and read_results(tmp_path / "run") == before


def test_a_sweep_does_not_borrow_an_edited_base_session(recipes, dataset, tmp_path):
    sweep = ["sweep", recipes["prototype"], "--data", dataset, *QUICK, "--set=data.max_sessions=2", "--out", tmp_path]
    assert command(*sweep, "--vary=seed=0") == command("rename", tmp_path / "base-1/model", "a", "z") == 0
    assert "'a' is now 'z'" in command(*sweep, "--vary=seed=0,1", "--resume")


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_learning_keeps_the_checkpoint_of_a_stopped_retraining(train, tmp_path, interrupt, flags):
    assert train() == 0
    steps = interrupt(4)
    assert "stopped" in train("--overwrite")
    before = contents(tmp_path / "model")
    assert "would be lost" in command("learn", tmp_path / "model", write_classes(tmp_path / "new", "x", 2), *flags)
    assert contents(tmp_path / "model") == before
    assert train("--resume") == 0 and len(steps) == 7


@pytest.fixture
def stopped(train, tmp_path, interrupt):
    """The command of a session on x and y that was stopped after two of its four steps."""
    assert train() == 0
    steps, learn = interrupt(3), ["learn", tmp_path / "model", write_classes(tmp_path / "new", "xy", 2), *OFTEN]
    assert "stopped" in command(*learn)
    return learn, steps


def test_a_plain_learn_does_not_cost_a_stopped_one_its_checkpoint(stopped, tmp_path):
    (learn, steps), before = stopped, contents(tmp_path / "model")
    other = ["learn", tmp_path / "model", write_classes(tmp_path / "other", "z", 2)]
    assert "would be lost" in command(*learn) and "would be lost" in command(*other)
    assert "the images or their class names have changed" in command(*other, "--resume")
    assert "other settings for session.batch" in command(*learn, "--resume", "--set=session.batch=3")
    assert "images to rehearse" in command(*learn, "--resume", "--rehearse", tmp_path / "data/train")
    assert contents(tmp_path / "model") == before
    assert command(*other, "--overwrite") == 0 and len(steps) == 3 + 4


def test_an_edit_outdates_a_stopped_session_until_it_is_undone(stopped, tmp_path):
    learn, steps = stopped
    with pytest.warns(UserWarning, match="began before this change"):
        assert command("rename", tmp_path / "model", "a", "z") == 0
    assert "has been edited" in command(*learn, "--resume")
    assert command("undo", tmp_path / "model") == command(*learn, "--resume") == 0 and len(steps) == 3 + 2


@pytest.mark.parametrize("edit", [["forget", "x"], ["forget", "x", "y"], ["rename", "x", "z"]])
@pytest.mark.parametrize("flags", [[], ["--extend"]])
def test_resuming_a_finished_session_does_not_revert_an_edit(train, tmp_path, edit, flags):
    learn = ["learn", tmp_path / "model", write_classes(tmp_path / "new", "xy", 2), *flags]
    assert train() == command(*learn) == command(edit[0], tmp_path / "model", *edit[1:]) == 0
    before = contents(tmp_path / "model")
    assert "since renamed or forgotten x" in command(*learn, "--resume")
    assert contents(tmp_path / "model") == before


@pytest.mark.filterwarnings("ignore:.*began before this change")
@pytest.mark.parametrize("retraining", [False, True])
def test_resuming_a_training_does_not_bring_a_forgotten_class_back(train, tmp_path, interrupt, retraining):
    assert train() == 0
    if retraining:
        interrupt(4)
        assert "stopped" in train("--overwrite")
    assert command("forget", tmp_path / "model", "a") == 0
    before = contents(tmp_path / "model")
    assert ("has been edited" if retraining else "other classes") in train("--resume")
    assert contents(tmp_path / "model") == before


@pytest.mark.parametrize("words", [["train", "DATA/train", "--preset"], ["run", "--data", "DATA"]], ids=lambda w: w[0])
def test_stopped_work_resumes_after_its_preset_has_changed(recipes, data, tmp_path, interrupt, monkeypatch, words):
    monkeypatch.setattr(loading, "PRESETS", tmp_path / "presets")
    loading.PRESETS.mkdir()
    preset = Path(shutil.copy(recipes["prototype"], loading.PRESETS / "small.toml"))
    words = [*(word.replace("DATA", str(data)) for word in words), "small", *OFTEN, "--set=base.warmup=0.5", "--out"]
    assert command(*words, tmp_path / "whole") == 0
    interrupt(4)
    assert "stopped" in command(*words, tmp_path / "broken")
    preset.write_text(preset.read_text().replace("lr = 0.05", "lr = 0.5").replace("rank = 8", "rank = 4"))
    assert "base.warmup" in command(*words[:-2], "--out", tmp_path / "broken", "--resume")
    assert command(*words, tmp_path / "broken", "--resume") == command(*words, tmp_path / "broken", "--resume") == 0
    whole, broken = (next((tmp_path / name).rglob("model.json")).parent for name in ("whole", "broken"))
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)


def test_extending_twice_with_one_folder_is_said_and_changes_nothing(train, tmp_path):
    extend = ["learn", tmp_path / "model", write_classes(tmp_path / "more", "a", 2, 50), "--extend"]
    assert train() == command(*extend) == 0
    before = model_folder.read_manifest(tmp_path / "model")["sessions"]
    with pytest.warns(UserWarning, match="already learned 2 of the 2 images"):
        assert command(*extend) == 0
    assert model_folder.read_manifest(tmp_path / "model")["sessions"] == before
    assert ckpd.Learner.load(tmp_path / "model").info()["images"]["a"] == 12


@pytest.mark.parametrize("words", [["forget", "a"], ["rename", "nothing", "z"], ["rename", "b", "z"]])
def test_any_writing_command_clears_the_weights_that_a_killed_one_left(train, tmp_path, snapshot, words):
    assert train() == 0
    killed = snapshot("model.json", tmp_path / "model")
    assert command("forget", tmp_path / "model", "a") == 0
    assert names(killed).count("weights") == 2
    command(words[0], killed, *words[1:])
    assert {path.name for path in killed.glob("*.safetensors")} == model_folder.files_of(
        model_folder.read_manifest(killed)
    )
    assert ckpd.Learner.load(killed).classes[0] != "a"


def test_a_damaged_manifest_costs_no_weights(train, tmp_path, snapshot):
    killed = snapshot("model.json", tmp_path / "model")
    assert train() == 0
    (killed / "model.json").write_text(json.dumps({"format_version": 1}))
    with model_folder.claimed(killed):
        assert "weights" in names(killed)


def test_the_checkpoint_of_a_stored_session_is_cleared(train, tmp_path, snapshot):
    assert train() == 0
    killed = snapshot("model.json", tmp_path / "model")
    assert command("learn", tmp_path / "model", write_classes(tmp_path / "new", "xy", 2), *OFTEN) == 0
    assert model_folder.CHECKPOINT in names(killed)
    with model_folder.claimed(killed):
        assert names(killed) == ["images", "images", "model.json", "weights", "weights"]


def test_a_run_clears_the_replacement_that_has_taken_its_place(run, tmp_path, snapshot):
    assert run() == 0
    killed = snapshot("results.json", tmp_path / "run")
    assert run("--overwrite", "--seed=1") == 0
    assert ".replacement" in names(killed)
    assert run("--resume", "--seed=1", "--out", killed) == 0
    assert names(killed) == ["model", "report.html", "results.json"]


def test_any_write_clears_dead_drafts_and_no_live_one(tmp_path):
    code = "import os, pathlib; from ckpd_fast import files\n"
    code += f"with files.replacing(pathlib.Path({str(tmp_path / 'a')!r})): os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(names(tmp_path)) == 1
    with files.replacing(tmp_path / "b") as draft:
        files.write_text(tmp_path / "c", "")
        draft.write_text("whole")
    assert names(tmp_path) == ["b", "c"]


def test_only_a_first_release_model_of_one_base_class_is_centred_anew(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1/prototype", tmp_path / "model")
    stored = ckpd.Learner.load(folder).model.head.centre
    manifest = json.loads((folder / "model.json").read_bytes())
    manifest["sessions"][0]["new_classes"], manifest["sessions"][1]["new_classes"] = ["a"], list("bcdef")
    (folder / "model.json").write_text(json.dumps(manifest))
    model = ckpd.Learner.load(folder).model
    torch.testing.assert_close(model.head.centre, model.memory.means.mean(0) * 7 / 8)
    assert not model.head.centre.allclose(stored)


def test_a_learner_replaces_only_the_checkpoint_of_a_session_that_has_ended(recipes, tmp_path, interrupt):
    def learn(labels, **options):
        learner = ckpd.Learner(recipes["prototype"], {"base.steps": 3, "runtime.checkpoint_seconds": 0})
        learner.learn(pairs(labels, 2), checkpoint=tmp_path / "checkpoint", **options)

    steps = interrupt(5)
    learn("ab")
    with pytest.raises(OSError, match="stopped"):
        learn("cd")
    with pytest.raises(FileExistsError, match="pass resume=True"):
        learn("ef")
    learn("cd", resume=True)
    assert len(steps) == 3 + 2 + 2
