"""Nothing of the user's is deleted, and nothing goes before its replacement is sure."""

import json
import resource
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpd_fast as ckpd
from ckpd_fast.experiments.run import read_results
from ckpd_fast.report.groups import group_runs
from ckpd_fast.storage import model_folder
from ckpd_fast.training.step import Stepper
from tests.tiny import pairs, picture, write_classes
from tests.training.test_processes import OFTEN, command

QUICK = ["--set=base.steps=2", "--set=session.steps=1"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def data(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "data")


@pytest.fixture
def run(recipes, data, tmp_path):
    return lambda *flags: command(
        "run", recipes["prototype"], "--data", data, *QUICK, "--out", tmp_path / "run", *flags
    )


@pytest.fixture
def train(recipes, data, tmp_path):
    return lambda *flags: command(
        "train", data / "train", "--preset", recipes["prototype"], *OFTEN, "--out", tmp_path / "model", *flags
    )


@pytest.fixture
def interrupt(monkeypatch):
    """Fail at the nth training step from now. Returns the list to which each step adds itself."""

    def at(nth):
        steps, step = [], Stepper.__call__

        def counted(*arguments):
            steps.append(1)
            if len(steps) == nth:
                raise OSError("stopped")
            return step(*arguments)

        monkeypatch.setattr(Stepper, "__call__", counted)
        return steps

    return at


def add_users_files(folder):
    save_file({"x": torch.ones(1)}, folder / "weights-backup.safetensors")
    shutil.copy(folder / model_folder.read_manifest(folder)["weights"], folder / "weights-0123456789ab.safetensors")
    for name in ("notes.txt", ".tmp-notes", "model.json.tmp", "weights-old.safetensors.tmp"):
        (folder / name).write_text("mine")
    ours = (model_folder.MANIFEST, *model_folder.files_of(model_folder.read_manifest(folder)))
    return {path: content for path, content in contents(folder).items() if path.name not in ours}


def test_learning_and_retraining_delete_only_what_we_wrote(train, tmp_path):
    assert train() == 0
    theirs = add_users_files(tmp_path / "model")
    assert command("learn", tmp_path / "model", write_classes(tmp_path / "new", "x", 2)) == train("--overwrite") == 0
    after = contents(tmp_path / "model")
    assert after.items() >= theirs.items() and len(after) == len(theirs) + 5


def test_a_run_replaces_only_what_it_wrote(run, tmp_path):
    assert run() == 0
    theirs = add_users_files(tmp_path / "run/model")
    assert run("--overwrite", "--seed=1") == 0
    assert contents(tmp_path / "run").items() >= theirs.items()
    assert read_results(tmp_path / "run")["config"]["seed"] == 1
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["model", "report.html", "results.json"]


@pytest.mark.parametrize("name", [model_folder.CHECKPOINT, model_folder.MANIFEST])
def test_another_programs_file_under_one_of_our_names_is_kept(train, tmp_path, name):
    (tmp_path / "model").mkdir()
    (path := tmp_path / "model" / name).write_text('{"mine": 1}')
    assert name in train("--overwrite")
    assert path.read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    "mistake", ["--data=nowhere", "--set=adapt.rank=99", "--set=backbone.name=hf:/nowhere", "--set=base.lr=1e38", None]
)
def test_an_earlier_run_outlives_a_replacement_that_fails(run, data, tmp_path, mistake):
    assert run() == 0
    before = contents(tmp_path / "run")
    if not mistake:
        (data / "test/a/100.png").write_text("not an image")
    assert run("--overwrite", "--set=base.weight_decay=1e9", mistake or "--seed=1") != 0
    assert contents(tmp_path / "run").items() >= before.items()


def test_a_stopped_replacement_resumes(run, tmp_path, interrupt):
    assert run() == 0
    steps = interrupt(3)
    assert "stopped" in run("--overwrite", "--seed=1")
    assert read_results(tmp_path / "run")["config"]["seed"] == 0
    assert run("--resume", "--seed=1") == 0
    assert read_results(tmp_path / "run")["config"]["seed"] == 1 and len(steps) == 5


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("changed", "named"), [("train/a/0.png", "training images of session 0"), ("test/a/100.png", "scoring images")]
)
def test_resume_names_the_images_that_changed(run, data, tmp_path, interrupt, changed, named, finished):
    interrupt(0 if finished else 3)
    assert (run() == 0) == finished
    before = contents(tmp_path / "run")
    picture("other", 0).save(data / changed)
    assert named in run("--resume")
    assert contents(tmp_path / "run") == before


def test_resume_names_the_settings_that_changed(run, train):
    assert run() == train() == 0
    assert "session.batch" in run("--resume", "--set=session.batch=3")
    assert "base.lr" in train("--resume", "--set=base.lr=0.3")


def test_a_retraining_resumes_beside_the_finished_model(train, tmp_path, interrupt):
    assert train("--seed=1") == 0
    wanted = ckpd.Learner.load(tmp_path / "model").model.state_dict()
    assert train("--overwrite") == 0
    steps = interrupt(4)
    assert "stopped" in train("--overwrite", "--seed=1")
    assert "other settings for seed" in train("--resume", "--seed=2")
    assert train("--resume", "--seed=1") == 0 and len(steps) == 7
    torch.testing.assert_close(ckpd.Learner.load(tmp_path / "model").model.state_dict(), wanted, rtol=0, atol=0)


@pytest.fixture
def learner(recipes):
    learner = ckpd.Learner(recipes["prototype"], {"base.steps": 1, "session.steps": 1})
    learner.learn(pairs("ab", 2))
    return learner


@pytest.mark.parametrize("moment", ["_sha256", "read"])
def test_a_reader_whose_weights_are_replaced_gets_the_new_model(learner, tmp_path, monkeypatch, moment):
    learner.save(tmp_path)
    learner.learn(pairs("c", 2))
    owner = model_folder.versions if moment == "_sha256" else model_folder.files
    original = getattr(owner, moment)

    def overtaken(*arguments):
        monkeypatch.setattr(owner, moment, original)
        learner.save(tmp_path)
        learner.rename("c", "z")  # The first change only makes those weights the earlier version's.
        learner.save(tmp_path)
        return original(*arguments)

    monkeypatch.setattr(owner, moment, overtaken)
    assert ckpd.Learner.load(tmp_path).classes == list("abz")


def test_reading_during_many_saves(learner, tmp_path):
    learner.save(tmp_path)
    writer = threading.Thread(target=lambda: [learner.save(tmp_path) for _ in range(60)])
    writer.start()
    while writer.is_alive():
        assert ckpd.Learner.load(tmp_path).classes == list("ab")


@pytest.mark.parametrize("limit", [1_000, 150_000])
def test_an_export_that_runs_out_of_room_leaves_nothing(learner, tmp_path, limit):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write {tmp_path / 'out'}"):
            learner.export(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_kpd_applies_a_new_rank(learner, tmp_path):
    learner.save(tmp_path)
    for label, rank in (("c", 8), ("d", 4)):
        learner = ckpd.Learner.load(tmp_path, {"adapt.method": "kpd", "adapt.rank": rank})
        assert learner.learn(pairs(label, 2))["ranks"] == [rank] * 3
        learner.save(tmp_path)


def test_runs_on_other_images_are_no_seeds_of_one_another(run, data, tmp_path):
    results = {}
    for seed in range(3):
        if seed == 2:
            picture("other", 0).save(data / "train/a/0.png")
        assert run("--overwrite", f"--seed={seed}") == 0
        results[seed] = read_results(tmp_path / "run")
    groups = group_runs(results | {"again": results[0]})
    assert [len(group.runs) for group in groups] == [2, 1] and groups[0].label != groups[1].label

    first = json.loads((Path(__file__).parents[1] / "stored/v1/results.json").read_bytes())
    moved = first | {"config": first["config"] | {"data": first["config"]["data"] | {"root": "elsewhere"}}}
    assert len(group_runs({"first": first, "moved": moved})) == 2
