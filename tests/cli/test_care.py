"""The commands that look after a model: fit-confidence, learn --check and --rehearse, audit, evaluate and export."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

from ckpd_fast import Learner
from ckpd_fast.cli import app, console
from ckpd_fast.inference import scoring
from ckpd_fast.storage import export
from tests.tiny import pairs, picture, write_classes

V1 = Path(__file__).parents[1] / "stored/v1"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def rows(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.fixture(scope="module")
def trained(recipes, tmp_path_factory):
    learner = Learner(recipes["prototype"], {"base.steps": 0, "session.steps": 2})
    learner.learn(pairs("abde", 8))
    learner.save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def model(ckpd, trained):
    """It knows a, b, d and e. `first` holds its training images, and `held` others."""
    write_classes(Path("first"), "abde", 8)
    write_classes(Path("held"), "abde", 10, first=100)
    return shutil.copytree(trained, Path("model"))


def twins(root, name, of):
    (root / name).mkdir(parents=True)
    for index in range(50, 58):
        picture(of, index).save(root / name / f"{index}.png")
    return root


@pytest.mark.parametrize("head", ["etf", "prototype"])
def test_fit_confidence_cures_a_stored_model_and_changes_no_score(ckpd, head, recwarn):
    model, held = shutil.copytree(V1 / head, Path("model")), write_classes(Path("held"), "abcdefgh", 25, first=100)
    before, stale = ckpd("predict", model, held).out, Learner.load(model)
    assert "fit-confidence" in ckpd("info", model).out
    assert "fit-confidence" in ckpd("predict", model, held / "a", "--unknown").err
    assert "Fitted to 200 held-out images" in ckpd("fit-confidence", model, held, "--accept", 0.8).err
    assert ckpd("predict", model, held).out == before and "held-out images" in ckpd("info", model).out
    fresh = ckpd("predict", model, write_classes(Path("fresh"), "abcdefgh", 25, first=200), "--unknown")
    assert 0.7 < sum(bool(row["label"]) for row in rows(fresh.out)) / 200 < 0.9 and "fit-confidence" not in fresh.err
    with pytest.raises(FileExistsError, match="saving would lose them"):
        stale.save(model)


def test_a_held_out_fit_outlasts_later_sessions_and_edits(ckpd, model):
    ckpd("fit-confidence", model, "held", "--accept", 0.7)
    ckpd("learn", model, write_classes(Path("new"), "az", 5, first=20), "--extend")
    ckpd("forget", model, "b")
    first, second = (record["confidence"] for record in Learner.load(model).sessions)
    assert (first["source"], first["images"], first["accept"], second["accept"]) == ("held-out", 40, 0.7, 0.7)
    assert "Nothing changed for z" in ckpd("fit-confidence", model, shutil.rmtree("held/b") or "held").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit-confidence model held --accept 95", "above 0 and below 1"),
        ("fit-confidence model held --accept nan", "above 0 and below 1"),
        ("fit-confidence model held --accept 0.99", "needs at least 99 held-out images, and there are 40"),
        ("fit-confidence model first", "not held out"),
        ("fit-confidence model new --accept 0.5", "has not learned the class 'z'"),
        ("fit-confidence model broken", "bad.png"),
        ("fit-confidence nowhere held", "not a model folder"),
        ("learn model new --check nowhere", "nowhere is not a folder"),
        ("learn model new --check new", "classes that the model already knows"),
        ("learn model new --check broken", "bad.png"),
        ("learn model new --check held --max-drop -1", "from 0 to 100"),
        ("learn model new --max-drop 5", "no effect without --check"),
        ("learn model new --rehearse new", "has not learned 'z'"),
        ("learn model new --rehearse broken", "bad.png"),
        ("learn model new --out held/a/100.png", "is a file"),
        ("evaluate model held --plot x.docx", "cannot draw a .docx file"),
        ("evaluate model held --wrong held", "is a folder"),
        ("evaluate model held --page held/a/100.png/page.html", "cannot write"),
        ("evaluate model held --wrong confusion.html", "different files"),
        ("evaluate model held --wrong held/a/100.png", "was not written by this command"),
        ("evaluate model held --plot held/a/100.png", "was not written by this command"),
        ("evaluate model held --page held/a/100.png", "was not written by this command"),
        ("evaluate model held --wrong model/model.json --overwrite", "part of a model"),
        ("learn model new --check first", "not held out"),
        ("learn model new --check held --rehearse held", "not held out"),
        ("learn model held --check held --extend", "not held out"),
        ("undo model", "no earlier version"),
        ("predict model held nowhere.png", "nowhere.png"),
        ("audit model nowhere", "nowhere is not a folder"),
    ],
)
def test_bad_input_is_named_before_any_training_and_leaves_the_model(ckpd, model, arguments, message):
    write_classes(Path("new"), "z", 6)
    (shutil.copytree("held", Path("broken")) / "b/bad.png").write_text("no image")
    before, files = contents(model), set(Path().iterdir())
    refused = ckpd(*arguments.split(), fails=True)
    assert message in refused.message and "training" not in refused.err and not refused.out
    assert contents(model) == before and set(Path().iterdir()) == files


def test_check_refuses_a_session_that_hurts_an_old_class(ckpd, model):
    before, new = contents(model), twins(Path("new"), "twin", "b")
    shutil.rmtree("held/b")
    write_classes(Path("held"), "b", 60, first=100)
    for extra in (["--set", "runtime.checkpoint_seconds=0"], ["--out", "copy"]):
        message = ckpd("learn", model, new, "--check", "held", *extra, fails=True).message
        assert re.search(r"for b from 100% to \d+% \(now mostly mistaken for twin\)\.", message)
    assert contents(model) == before and not Path("copy").exists()
    learner = Learner.load(model)
    with pytest.raises(ValueError, match="the session was refused"):
        learner.learn(new, check=pairs("b", 60, first=100), max_drop=5)
    assert learner.classes == list("abde")

    printed = ckpd("learn", model, new, "--check", "held", "--max-drop", 100, "--rehearse", "first").err
    assert "Found 1 class and 8 images" in printed and "The check passed on 90 images of 4 of the 4 old" in printed
    assert printed.count("is easily confused with") == 1 and "the other way round" in printed and "--extend" in printed
    learner = Learner.load(model)
    assert learner.sessions[-1]["rehearsed"] == 32 and learner.info()["images"]["a"] == 8


def test_resuming_into_another_folder_takes_only_this_session_s_result(ckpd, model):
    new = write_classes(Path("new"), "z", 3)
    other = contents(shutil.copytree(V1 / "prototype", "other"))
    refused = ckpd("learn", model, new, "--out", "other", "--resume", fails=True)
    assert "already holds a model" in refused.message and not refused.err and contents("other") == other
    ckpd("learn", model, new, "--out", "copy")
    again = ckpd("learn", model, new, "--out", "copy", "--resume").err
    assert "nothing new to learn" in again and "training:" not in again and len(Learner.load("copy").sessions) == 2


def test_audit_finds_misfiled_images_that_the_model_has_learned_and_copies(ckpd, recipes):
    folder = write_classes(Path("photos"), "abde", 8)
    picture("a", 30).save(folder / "b/=stray.png")
    shutil.copy(folder / "d/1.png", folder / "d/copy.png")
    picture("e", 2).resize((64, 64), 0).save(folder / "e/large.jpg", quality=98, subsampling=0)
    ckpd("train", folder, "--out", "model", "--preset", recipes["prototype"], "--set", "base.steps=5")
    write_classes(folder, "z", 5)
    shutil.copy(folder / "a/3.png", folder / "z/taken.png")
    (folder / "z/bad.png").write_text("no image")
    found = rows(ckpd("audit", "model", folder).out)
    assert next(iter(found[0])) == "path"
    brief = [(Path(row["path"]).name, row["problem"], Path(row["detail"]).name) for row in found]
    # The tiny backbone is random, and gets two of the other 37 images wrong as well.
    assert {row[:2] for row in brief[:2]} == {("=stray.png", "misfiled"), ("taken.png", "misfiled")}
    assert ("=stray.png", "misfiled", "a") in brief and len(brief) <= 8 and brief[-1][:2] == ("bad.png", "unreadable")
    assert brief[-4:-1] == [
        ("taken.png", "conflict", "3.png"),
        ("copy.png", "duplicate", "1.png"),
        ("large.jpg", "duplicate", "2.png"),
    ]


def test_audit_of_a_clean_or_tiny_folder_finds_nothing(ckpd, model):
    for folder in ("held", write_classes(Path("one"), "a", 1), write_classes(Path("lone"), "yz", 1)):
        assert ckpd("audit", model, folder).out == "path,label,problem,detail,probability\n"
    assert json.loads(ckpd("audit", V1 / "etf", "one", "--format", "json").out) == []


def test_evaluate_lists_and_shows_each_wrong_image(ckpd, model):
    ckpd("rename", model, "a", "<i>=é")
    Path("held/a").rename("held/<i>=é")
    picture("a", 70).save("held/b/<script>.png")
    assert "1 of 11" in ckpd("evaluate", model, "held", "--wrong", "wrong.csv").out
    listed = rows(Path("wrong.csv").read_text("utf-8-sig"))
    assert listed == [{"path": "held/b/<script>.png", "label": "b", "predicted": "<i>=é"}]
    page = Path("confusion.html").read_text("utf-8")
    assert "b → &lt;i&gt;=é" in page and page.count('src="data:image/jpeg') == 4
    assert "<script>" not in page and "<i>" not in page
    Path("mine.html").write_text("my own page")
    assert "--page" in ckpd("evaluate", model, "held", "--plot", "mine.png").err
    assert Path("mine.html").read_text() == "my own page" and "confusion.html" in ckpd("evaluate", model, "held").err


def test_an_export_that_was_stopped_among_its_files_can_be_repeated(ckpd, model, monkeypatch):
    moves, move = [], shutil.move
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(export.shutil, "move", lambda *paths: moves.append(move(*paths)) or 1 / (2 - len(moves)))
        Learner.load(model).export("out")
    Path("out/notes.txt").touch()
    assert "not an empty folder" in ckpd("export", model, "out", fails=True).message
    Path("out/notes.txt").unlink()
    ckpd("export", model, "out")
    names = {"backbone", "classifier.json", "classifier.pt2", "confidence.pt2"}
    assert {path.name for path in Path("out").iterdir()} == names and not list(Path().glob(".*"))


def test_a_plugin_may_have_dots_in_its_name_and_runs_once(ckpd, model):
    Path("my.care.plugin.py").write_text("print('plugged in')")
    assert ckpd(*2 * ["--plugin", "my.care.plugin.py"], "info", model).out.count("plugged in") == 1
    Path("json.py").touch()
    assert "another module is called json" in ckpd("--plugin", "json.py", "info", model, fails=True).message


@pytest.mark.parametrize("command", [None, *(command.callback.__name__ for command in app.registered_commands)])
def test_help_shows_flags_without_a_value(ckpd, command):
    printed = ckpd(*[command.replace("_", "-")] if command else [], "--help").out
    assert "--help" in printed and "bool" not in printed.lower()


def test_a_log_says_how_long_is_left_without_a_line_for_each_step(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    with console.watching() as callback:
        for step in range(101, 401):
            now[0] += 2
            callback({"kind": "step", "session": 0, "step": step, "steps": 400, "loss": 0.5})
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "training: step 102 of 400, loss 0.500, about 10 min left" and 5 < len(lines) < 20


def test_evaluate_replaces_only_what_it_wrote(ckpd, model):
    for suffix in ("png", "pdf", "svg", "jpg"):
        for _ in range(2):
            ckpd("evaluate", model, "held", "--wrong", "wrong.csv", "--plot", f"plot.{suffix}")
    Path("wrong.csv").write_bytes(notes := Path("wrong.csv").read_bytes().replace(b"\n", b",my note\r\n"))
    picture("a", 0).save("confusion.png")
    mine = Path("confusion.png").read_bytes()
    assert "--overwrite" in ckpd("evaluate", model, "held", "--wrong", "wrong.csv", fails=True).message
    assert "confusion.png was not written by this command" in ckpd("evaluate", model, "held").err
    assert (Path("wrong.csv").read_bytes(), Path("confusion.png").read_bytes()) == (notes, mine)
    ckpd("evaluate", model, "held", "--wrong", "wrong.csv", "--overwrite")
    assert b"my note" not in Path("wrong.csv").read_bytes()


def test_the_page_shows_only_images_that_were_scored(ckpd, model):
    ckpd("evaluate", model, twins(Path("only"), "a", "b"))
    page = Path("confusion.html").read_text("utf-8")
    assert page.count("<img") == page.count('alt="only/a/') == 6


@pytest.mark.parametrize("name", ["x\r=1+1.png", "y;=1+1;.png", "z\n@a.png", "t\t+1.png", 'q;"=1;.png'])
def test_no_file_name_starts_a_formula(ckpd, model, name):
    picture("a", 0).save(name, "PNG")
    printed = ckpd("predict", model, name).out
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(printed, newline=""), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+@"))]
    assert len(list(csv.reader(io.StringIO(printed, newline="")))) == 2


def swapped(root):
    return twins(twins(root, "a", "b"), "b", "a")


def test_labels_that_contradict_the_model_are_refused_and_audited(ckpd, model):
    before, folder = contents(model), write_classes(swapped(Path("mixed")), "d", 8, first=50)
    new = write_classes(Path("new"), "z", 3)
    for arguments in (["learn", model, folder, "--extend"], ["learn", model, new, "--rehearse", folder]):
        message = ckpd(*arguments, fails=True).message
        assert re.search(r"\d of 8 under a look like b, \d of 8 under b look like a\. ", message)
    assert "contradict" in ckpd("fit-confidence", model, folder, fails=True).message
    shutil.copytree("first/a", "again/other")
    assert "8 of the 8 images of other are also images of a" in ckpd("learn", model, "again", fails=True).message
    assert contents(model) == before
    found = [(row["label"], row["detail"]) for row in rows(ckpd("audit", model, folder).out)]
    assert sorted(found) == 8 * [("a", "b")] + 8 * [("b", "a")]
    ckpd("learn", model, folder, "--extend", "--trust-labels")


def test_a_stray_misfiled_image_does_not_stop_a_session(ckpd, model):
    picture("b", 70).save("held/a/stray.png")
    assert "extended a, b, d, e" in ckpd("learn", model, "held", "--extend").err


@pytest.mark.parametrize("change", ["resized", "mirrored", "turned"])
def test_near_copies_are_not_held_out(ckpd, model, change):
    for path in list(Path("first").rglob("*.png")):
        image = Image.open(path).resize((64, 64))
        image = {"resized": image, "mirrored": ImageOps.mirror(image), "turned": image.rotate(90)}[change]
        image.save(path.with_suffix(".jpg"), quality=95)
        path.unlink()
    new = write_classes(Path("new"), "z", 3)
    for arguments in (["fit-confidence", model, "first"], ["learn", model, new, "--check", "first"]):
        assert "not held out" in ckpd(*arguments, fails=True).message
    shutil.copy("first/a/1.jpg", "held/a")
    with pytest.warns(UserWarning, match="left out 1 image that"):
        assert "Fitted to 40 held-out" in ckpd("fit-confidence", model, "held").err


def test_one_class_does_not_speak_for_its_whole_session(ckpd, model):
    folder = write_classes(Path("few"), "a", 30, first=100)
    assert "Add images of b, d, e" in ckpd("fit-confidence", model, folder, fails=True).message


@pytest.mark.parametrize(("lost", "passes"), [([2, 0], True), ([4, 0], True), ([5, 0], False), ([4, 4], False)])
def test_the_check_allows_for_chance(ckpd, model, monkeypatch, lost, passes):
    truth = torch.arange(2).repeat_interleave(16)
    after = torch.where(torch.arange(32) % 16 < torch.tensor(lost)[truth], 4, truth)
    monkeypatch.setattr(scoring, "classify", lambda state, *_: (truth, after if len(state.history) > 1 else truth))
    new, held = write_classes(Path("new"), "z", 3), write_classes(Path("two"), "ab", 16, first=100)
    done = ckpd("learn", model, new, "--check", held, "--set=session.steps=0", fails=not passes)
    assert "could be chance" in done.err if passes else "mistaken for z" in done.message
    assert "--rehearse" not in str(done.message)
