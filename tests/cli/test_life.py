"""The manual's walk through a model's life, command for command."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ckpd_fast import Learner
from ckpd_fast.learner import stored_state
from tests.tiny import picture, write_classes

ROOT = Path(__file__).parents[2]
V1 = ROOT / "tests/stored/v1"


def test_the_walk(ckpd, recipes):
    write_classes(Path("photos/first"), ["cup", "fork", "jug", "plate"], 20)
    write_classes(Path("photos/new"), ["bowl", "mug"], 5)
    write_classes(Path("photos/more"), ["mug", "vase"], 4, first=10)
    for folder, count in (("unseen", 2), ("held-out", 15)):
        write_classes(Path("photos", folder), ["cup", "vase"], count, first=50)
    Path("photos/unseen/broken.jpg").write_text("no image")
    walk = re.search(r"```sh\n(.*?)```", (ROOT / "docs/own-data.md").read_text(encoding="utf-8"), re.S)[1]
    printed = {}
    for line in walk.splitlines():
        _, *arguments = shlex.split(line, comments=True)
        printed[arguments[0]] = ckpd(*arguments, *["--preset", recipes["prototype"]] * (arguments[0] == "train"))

    assert "learned vase and extended mug from 8 images" in printed["learn"].err
    assert re.search(r"9  beaker\n", printed["info"].out) and "fork" not in printed["info"].out
    facts = json.loads(ckpd("info", "model", "--json").out)
    assert facts["classes"] == ["cup", "jug", "plate", "bowl", "beaker", "vase"] and facts["bytes"] > 1e5
    assert facts | {"bytes": 0} == Learner.load("model").info() | {"bytes": 0}
    rows = list(csv.DictReader(printed["predict"].out.splitlines()))
    assert list(rows[0]) == ["path", "label", "score", "probability"] and "broken.jpg" in printed["predict"].err
    assert len({row["path"] for row in rows}) == 4 and rows[0]["label"] == "cup"
    assert "broken.jpg" in ckpd("predict", "model", "photos/unseen", fails=True).message
    assert json.loads(ckpd("predict", "model", "photos/unseen/broken.jpg", "--skip-bad", "--format=json").out) == []


def test_learning_into_another_folder_and_bad_edits_leave_the_original(ckpd):
    model = shutil.copytree(V1 / "prototype", Path("model"))
    before, new = {path: path.read_bytes() for path in model.iterdir()}, write_classes(Path("new"), "az", 2)
    assert "--extend" in ckpd("learn", model, new, "--out", "copy", fails=True).message
    assert not Path("copy").exists()
    ckpd("learn", model, new, "--extend", "--out", "copy")
    assert json.loads(ckpd("info", "copy", "--json").out)["classes"] == list("abcdefghz")
    for arguments, message in (
        (["learn", model, new, "--extend", "--out", "copy"], "already holds a model"),
        (["forget", model, "a", "z"], "no class 'z'"),
        (["rename", model, "a", "b"], "already has"),
        (["forget", "nowhere", "a"], "not a model folder"),
        (["info", "nowhere"], "not a model folder"),
    ):
        assert message in ckpd(*arguments, fails=True).message
    assert {path: path.read_bytes() for path in model.iterdir() if path.name != ".lock"} == before


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], "torch"),
        (["info", V1 / "etf"], "torch"),
        (["predict", V1 / "transformers-5.0.0/dinov2", "x.png"], "transformers"),
    ],
)
def test_quick_commands_import_nothing_slow(tmp_path, arguments, absent):
    picture("a", 0).save(tmp_path / "x.png")
    code = f"import sys; sys.modules['{absent}'] = sys.modules['torch._dynamo'] = None\n"
    code += "from ckpd_fast.cli import main; main()"
    assert subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path)


@pytest.mark.parametrize("size", [16, 24])
@pytest.mark.parametrize("variant", ["vit", "deit", "dinov2", "registers", "gated"])
def test_scoring_without_the_library_gives_its_features(recipes, tmp_path, variant, size):
    from tests.models.test_families import TRANSFORMERS, transformers_folder

    folder, x = V1 / "transformers-5.27.1/dinov2_with_registers", torch.rand(2, 3, 8, 8)
    if variant != "gated":
        name = f"hf:{transformers_folder(tmp_path / 'source', *TRANSFORMERS[variant])}"
        learner = Learner(recipes["prototype"], {"backbone.name": name, "backbone.image_size": size, "base.steps": 0})
        learner.learn([(picture("a", 0), "a")])
        learner.save(folder := tmp_path / "model")
        x = torch.rand(2, 3, size, size)
    quick, whole = stored_state(folder, {}, scoring_only=True).classifier.backbone, Learner.load(folder).model.backbone
    assert (type(quick) is type(whole)) == (variant == "gated")
    torch.testing.assert_close(quick(x), whole(x), rtol=1e-4, atol=1e-4)
