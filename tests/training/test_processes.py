"""Real kills, a real write failure, and real second processes."""

import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast.cli import main
from ckpd_fast.experiments.run import read_results
from ckpd_fast.storage import model_folder
from tests.tiny import write_classes

# The command line, killed just before the nth time that it would put a file of some name in place.
KILLED = """
import os, pathlib, signal, sys
from ckpd_fast.cli import main

name, left = sys.argv[1], int(sys.argv[2])
replace = pathlib.Path.replace

def dying(self, target):
    global left
    left -= target.name == name
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)

pathlib.Path.replace = dying
main(sys.argv[3:])
"""
SETTINGS = ["base.steps=6", "session.steps=4", "runtime.checkpoint_seconds=0", "adapt.dropout=0.1"]
OFTEN = [f"--set={setting}" for setting in SETTINGS]


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code


def killed(name, nth, *arguments):
    run = subprocess.run([sys.executable, "-c", KILLED, name, str(nth), *arguments], capture_output=True, text=True)
    assert run.returncode == -signal.SIGKILL, run.stderr


def weights(folder):
    return ckpd.Learner.load(folder).model.state_dict()


def scores(folder):
    return [(session["per_class"], session["layers"]) for session in read_results(folder)["sessions"]]


@pytest.mark.parametrize(("name", "nth"), [(model_folder.CHECKPOINT, 9), ("results.json", 3)])
def test_a_killed_run_resumes_to_the_same_result(recipes, dataset, tmp_path, name, nth):
    run = ["run", recipes["etf"], "--data", dataset, *OFTEN, "--out"]
    assert command(*run, tmp_path / "whole") == 0
    killed(name, nth, *run, tmp_path / "broken")
    assert "--resume" in command(*run, tmp_path / "broken")
    assert command(*run, tmp_path / "broken", "--resume") == 0
    torch.testing.assert_close(weights(tmp_path / "broken/model"), weights(tmp_path / "whole/model"), rtol=0, atol=0)
    assert scores(tmp_path / "broken") == scores(tmp_path / "whole")


def test_killed_train_and_learn_resume_to_the_same_model(recipes, dataset, tmp_path, monkeypatch):
    train = [
        "train",
        dataset / "train",
        "--preset",
        recipes["prototype"],
        *OFTEN,
        *(f"--set=base.{setting}" for setting in ("optimizer=adamw", "remember=3")),
        "--out",
    ]
    whole, broken, new = tmp_path / "whole", tmp_path / "broken", write_classes(tmp_path / "new", "xy", 3)
    assert command(*train, whole) == command("learn", whole, new) == 0

    killed(model_folder.CHECKPOINT, 5, *train, broken)
    from ckpd_fast.training.step import Stepper

    steps, step = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda *arguments: steps.append(1) or step(*arguments))
    assert command(*train, broken, "--resume") == 0
    assert len(steps) == 2

    killed(model_folder.MANIFEST, 1, "learn", broken, new)
    assert ckpd.Learner.load(broken).classes == list("abcdefgh")
    assert command("learn", broken, new, "--resume") == command("learn", broken, new, "--resume") == 0
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert len(list(broken.iterdir())) == len(list(whole.iterdir()))


@pytest.fixture
def model(recipes, dataset, tmp_path):
    assert (
        command("train", dataset / "train", "--preset", recipes["etf"], "--set=base.steps=2", "--out", tmp_path / "m")
        == 0
    )
    return tmp_path / "m"


def test_a_write_that_fails_midway_keeps_the_last_model(model, tmp_path):
    new, files = write_classes(tmp_path / "new", "xy", 3), sorted(model.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = command("learn", model, new)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message
    assert sorted(model.iterdir()) == files and len(ckpd.Learner.load(model).classes) == 8


def test_a_full_disk_keeps_the_last_model(model, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    size = sum(path.stat().st_size for path in model.iterdir()) * 3 // 2
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        shutil.copytree(model, disk / "m")
        assert "No space left" in command("learn", disk / "m", write_classes(tmp_path / "new", "xy", 3))
        torch.testing.assert_close(weights(disk / "m"), weights(model), rtol=0, atol=0)
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_second_writer_is_refused(model, tmp_path):
    code = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, model / ".lock"], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        assert "another process is writing" in command("learn", model, write_classes(tmp_path / "new", "x", 1))
        writer.kill()
    assert command("learn", model, tmp_path / "new") == 0


@pytest.mark.parametrize(
    ("head", "own"),
    [
        ("etf", ["base.steps=6", "etf.separate=0.5"]),
        ("prototype", ["base.steps=14", "base.batch=6", "base.remember=4"]),
    ],
)
def test_two_processes_give_the_result_of_one(recipes, dataset, tmp_path, head, own):
    settings = [*own, "session.steps=4", "session.batch=7", "runtime.micro_batch=3"]
    run = ["run", recipes[head], "--data", dataset, *(f"--set={setting}" for setting in settings), "--out"]
    assert command(*run, tmp_path / "one", "--set=runtime.micro_batch=64") == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "ckpd_fast", *run, tmp_path / "two"], check=True, timeout=300
    )
    assert read_results(tmp_path / "two")["hardware"]["processes"] == 2
    assert scores(tmp_path / "two") == scores(tmp_path / "one")
    torch.testing.assert_close(weights(tmp_path / "two/model"), weights(tmp_path / "one/model"), rtol=0, atol=1e-3)
