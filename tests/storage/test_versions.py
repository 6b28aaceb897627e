"""A model folder keeps its training images apart from its weights, and the version before its last change."""

import shutil
from pathlib import Path

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast.storage import model_folder
from tests.storage.test_lost_work import contents
from tests.tiny import pairs, write_classes
from tests.training.test_processes import command, weights

STORED = Path(__file__).parents[1] / "stored"
QUICK = {"base.steps": 0, "session.steps": 1, "session.exemplars": 3}


@pytest.fixture
def model(recipes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learner = ckpd.Learner(recipes["prototype"], QUICK)
    learner.learn(pairs("abcd", 4))
    learner.save("model")
    write_classes(Path("new"), "xy", 3)
    return Path("model")


def holders(folder, tensor):
    """The kinds of file in which these very bytes stand."""
    return {path.name.partition("-")[0] for path, data in contents(folder).items() if tensor.numpy().tobytes() in data}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("learn model new", "the last session, on x, y"),
        ("rename model a z", "`rename`"),
        ("fit-confidence model held", "`fit-confidence`"),
        ("train new --out model --overwrite --preset RECIPE", "the replacement"),
    ],
)
def test_each_change_can_be_undone_once(model, recipes, capsys, words, said):
    write_classes(Path("held"), "abcd", 5, first=50)
    before = contents(model)
    assert command(*words.replace("RECIPE", str(recipes["prototype"])).split()) == 0 and contents(model) != before
    ckpd.Learner.load(model).save(model)  # Saving again is no change.
    capsys.readouterr()
    assert command("info", model) == command("undo", model) == 0
    assert all(said in text for text in capsys.readouterr()) and contents(model) == before
    assert "no earlier version" in command("undo", model)


@pytest.mark.parametrize("words", ["undo model", "forget model a", "rename model a z"])
def test_a_kill_at_any_moment_leaves_one_whole_state(model, monkeypatch, words):
    def outcome(folder):
        now = "".join(ckpd.Learner.load(folder).classes)
        command("undo", folder)
        assert {path.name for path in folder.glob("*.safe*")} == model_folder.files_of(
            model_folder.read_manifest(folder)
        )
        return now, "".join(ckpd.Learner.load(folder).classes)

    def copying(real):
        def then_copy(path, *arguments, **options):
            real(path, *arguments, **options)
            copies.append(shutil.copytree(model, Path(f"killed-{len(copies)}")))

        return then_copy

    assert command("learn", model, "new") == 0
    copies = []
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        assert command(*words.split()) == 0
    assert {outcome(copy) for copy in copies} == {("abcdxy", "abcd"), outcome(model)}


@pytest.mark.parametrize("python", [False, True])
def test_forgetting_clears_the_earlier_version_too(model, python, capsys):
    memory = ckpd.Learner.load(model).model.memory
    traces = memory.images[1], memory.means[1], memory.sketches[5], memory.fingerprints[5]
    assert all(holders(model, trace) for trace in traces)
    if python:
        learner = ckpd.Learner.load(model)
        learner.forget("a")
        learner.rename("b", "z")
        learner.forget("z")
        learner.learn(pairs("a", 2, first=9))
        learner.save(model)
    else:
        assert command("forget", model, "a") == command("rename", model, "b", "z") == command("forget", model, "z") == 0
        assert "would undo the change before this one: the last `rename`" in capsys.readouterr().err
    assert not any(holders(model, trace) for trace in traces) and '"b"' not in (model / "model.json").read_text()
    assert command("undo", model) == 0 and ckpd.Learner.load(model).classes == list("cd")


def test_forgetting_drops_an_earlier_version_of_another_model(model, recipes):
    assert command("train", "new", "--out", model, "--overwrite", "--preset", recipes["prototype"]) == 0
    assert command("forget", model, "x") == 0 and "no earlier version" in command("undo", model)


@pytest.mark.parametrize("origin", [None, "0.2.0/model", "v1/prototype", "v1/etf"])
def test_a_model_is_passed_on_without_its_images(model, capsys, origin):
    if origin:
        model = shutil.copytree(STORED / origin, Path("stored"))
        assert command("info", model) == 0 and "The weights file holds" in capsys.readouterr().out
    whole, before = ckpd.Learner.load(model), weights(model)
    assert command("rename", model, "a", "z") == command("info", model) == 0
    assert f"holds {whole.info()['stored_images']} of the training images" in capsys.readouterr().out
    assert holders(model, whole.model.memory.images[0]) == {"images"}
    assert command("undo", shutil.copytree(model, Path("undone"))) == 0
    torch.testing.assert_close(weights("undone"), before, rtol=0, atol=0)

    for path in model.glob("images-*"):
        path.unlink()
    assert command("undo", model) == command("rename", model, "d", "e2") == command("info", model) == 0
    assert "no training images" in capsys.readouterr().out
    shared = ckpd.Learner.load(model)
    assert shared.predict("new/x", 3) == [
        answer._replace(label="e2") if answer.label == "d" else answer for answer in whole.predict("new/x", 3)
    ]
    assert "lacks its file of training images" in command("learn", model, write_classes(Path("more"), "q", 2))
    if origin in ("v1/prototype", "v1/etf"):
        assert "fit-confidence" in command("predict", model, "new", "--unknown")
        assert command("fit-confidence", model, write_classes(Path("held"), "abcefgh", 8, first=50)) == 0
    assert command("predict", model, "new", "--unknown") == command("forget", model, "b") == 0
    assert command("predict", model, "new", "--set=runtime.eval_precision=int8") == 0
