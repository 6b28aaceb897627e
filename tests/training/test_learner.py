import json
import multiprocessing
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, snapshot
from tests.tiny import pairs


def taught(recipe, settings=None, callback=None):
    learner = ckpd.Learner(recipe, settings)
    learner.learn(pairs("abcd", 8), callback=callback)
    learner.learn(pairs("ef", 4), callback=callback)
    return learner


def losses(recipe, settings=None):
    events = []
    taught(recipe, settings, events.append)
    return torch.tensor([event["loss"] for event in events if event["kind"] == "step"])


@pytest.fixture(scope="module")
def folder(recipes, tmp_path_factory):
    taught(recipes["etf"]).save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize("head", ["etf", "prototype"])
def test_learns_new_classes_and_keeps_old_ones(recipes, device, head):
    learner = taught(recipes[head], {"session.steps": 100, "runtime.device": str(device)})
    result = learner.evaluate(pairs("abcdef", 5, first=50))
    assert result.base_accuracy >= 90 and result.novel_accuracy >= 90
    assert len(learner.model.memory.images) == len(learner.model.memory.means) == 6


@pytest.mark.parametrize("method", ["ckpd", "kpd", "freeze", "full", "svd", "asvd", "lora"])
def test_each_method_changes_only_its_part_of_the_backbone(folder, tmp_path, method):
    learner = ckpd.Learner.load(folder, {"adapt.method": method, "session.steps": 3})
    before = snapshot(learner.model.backbone.net)
    layers = learner.learn(pairs("g", 3))["layers"]
    after = learner.model.backbone.net.state_dict()
    assert list(after) == list(before)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    if method == "full":
        assert changed == {key for key in before if not key.startswith("norm.")}
    else:
        assert changed == {f"{name}.weight" for name in layers} and len(layers) == (method != "freeze") * 3
    if method == "kpd":  # it keeps its first adapters, also through a save
        learner.save(tmp_path)
        record = ckpd.Learner.load(tmp_path).learn(pairs("h", 3))
        assert record["layers"] == layers and "decompose" not in record["stages"]


@pytest.mark.parametrize("block", ["ss2d", "ssm"])
def test_fast_and_reference_backends_give_one_loss_curve(recipes, device, block):
    settings = {"etf.block": block, "base.lr": 0.01, "runtime.device": str(device)}
    fast = losses(recipes["etf"], settings)
    with ckpd.ops.reference_only():
        torch.testing.assert_close(losses(recipes["etf"], settings), fast, rtol=5e-3, atol=1e-3)
    assert fast[39] < fast[0] / 4


@pytest.mark.parametrize("change", [{"runtime.micro_batch": 2}, {"runtime.cache_mb": 0}], ids=str)
@pytest.mark.parametrize("views", [{"views": 3}, {"mixup": 0.4}], ids=str)
def test_accumulation_and_caching_change_nothing(recipes, change, views):
    augment = {"crop": 0.6, "flip": True} | views
    settings = {"base.steps": 4, "session.steps": 4, "etf.separate": 0.5, "etf.suppress_base": 10}
    settings |= {"base.augment": augment, "session.augment": augment}
    torch.testing.assert_close(*(losses(recipes["etf"], settings | c) for c in (change, {})), rtol=1e-3, atol=1e-4)


def test_a_cpu_trains_a_large_batch_in_pieces_with_the_same_losses(recipes, monkeypatch):
    def train(tokens):
        monkeypatch.setattr("ckpd_fast.models.backbones.backbone._TOKENS_A_THREAD", tokens)
        settings = {"base.steps": 4, "base.batch": 48, "runtime.device": "cpu"}
        learner, sizes, events = ckpd.Learner(recipes["prototype"], settings), [], []
        learner.model.backbone.blocks[-1].register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
        learner.learn(pairs("abcd", 16), callback=events.append)
        return max(sizes), [event["loss"] for event in events if event["kind"] == "step"]

    (piece, cut), (batch, whole) = train(1), train(1 << 20)
    assert piece == 16 and batch >= 48 and len(whole) == 4
    torch.testing.assert_close(cut, whole, rtol=1e-3, atol=1e-4)


def test_classes_of_any_size_from_a_single_base_class(recipes):
    learner = ckpd.Learner(recipes["prototype"], {"runtime.precision": "bf16"})
    learner.learn(pairs("a", 1))
    learner.learn(pairs("b", 2) + pairs("c", 500))
    assert learner.evaluate(pairs("bc", 3, first=600)).accuracy == 100


def test_a_failed_session_changes_nothing(folder):
    learner = ckpd.Learner.load(folder, {"session.lr": 1e30})
    before = snapshot(learner.model)
    with pytest.raises(ValueError, match="already learned the class 'e'"):
        learner.learn(pairs("eg", 2))
    with pytest.raises(FloatingPointError, match="diverged"):
        learner.learn(pairs("g", 2))
    assert_unchanged(learner.model, before)
    assert learner.classes == list("abcdef")


def test_limits_and_bad_settings_are_refused_before_training(recipes):
    with pytest.raises(ValueError, match="20,001 classes is over the limit"):
        ckpd.Learner(recipes["prototype"]).learn([("unread.png", label) for label in range(20_001)])
    with pytest.raises(ValueError, match=r"adapt\.rank: expected 1 to 32"):
        ckpd.Learner(recipes["etf"], {"adapt.rank": 33}).learn([("unread.png", 0)])


def test_a_stale_learner_cannot_save_over_newer_sessions(folder, tmp_path):
    first, second = (ckpd.Learner.load(folder, {"session.steps": 1}) for _ in range(2))
    first.learn(pairs("g", 2))
    second.learn(pairs("h", 2))
    first.save(tmp_path)
    with pytest.raises(FileExistsError, match="saving would lose them"):
        second.save(tmp_path)
    assert ckpd.Learner.load(tmp_path).classes[-1] == "g"


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("weights-*", lambda content: content[:-1], "damaged or truncated"),
        ("images-*", lambda content: content[:-1], "without that file the model still predicts"),
        ("model.json", lambda content: content[:99], "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'version": 2', b'version": 3'), "format version 3"),
    ],
)
def test_a_damaged_folder_is_named(folder, tmp_path, pattern, damage, message):
    ckpd.Learner.load(folder).save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ckpd.Learner.load(tmp_path)


@pytest.mark.gpu
def test_a_gpu_model_opens_on_a_cpu(recipes, tmp_path):
    learner, x = taught(recipes["etf"], {"runtime.device": "cuda"}), torch.rand(3, 3, 16, 16)
    learner.save(tmp_path)
    on_cpu = ckpd.Learner.load(tmp_path, {"runtime.device": "cpu"})
    torch.testing.assert_close(on_cpu.model(x), learner.model(x.cuda()).cpu(), rtol=0, atol=5e-3)


def test_the_exported_classifier_runs_without_this_package(recipes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    learner, x = ckpd.Learner(recipes["etf"], {"base.steps": 2}), torch.rand(3, 3, 16, 16)
    learner.learn(pairs("ab", 2))
    learner.export(tmp_path / "out", onnx=True)
    torch.save(x, tmp_path / "x.pt")
    code = "import sys, torch; sys.modules['ckpd_fast'] = None\n"
    code += "print(torch.export.load('out/classifier.pt2').module()(torch.load('x.pt')).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "out/classifier.onnx").run(None, {"images": x.numpy()})
    for found in (json.loads(printed), scores):
        torch.testing.assert_close(torch.tensor(found), learner.model(x), rtol=0, atol=1e-4)
    assert {path.name for path in (tmp_path / "out").glob("classifier*")} == {
        f"classifier.{suffix}" for suffix in ("json", "pt2", "onnx")
    }
    for path in (path for path in (tmp_path / "out").rglob("*") if path.is_file()):
        content = (
            b"".join(map((z := zipfile.ZipFile(path)).read, z.namelist()))
            if path.suffix == ".pt2"
            else path.read_bytes()
        )
        places = (Path(ckpd.__file__).parents[1], Path(torch.__file__).parent, tmp_path.parent)
        assert not [place for place in places if bytes(place) in content], path
        assert path.stat().st_mode == (tmp_path / "x.pt").stat().st_mode, path
    assert json.loads((tmp_path / "out/classifier.json").read_bytes())["classes"] == ["a", "b"]


def test_two_learners_in_threads_learn_what_each_does_alone(recipes):
    def weights(seed):
        settings = {"seed": seed, "base.steps": 3, "session.steps": 6, "adapt.dropout": 0.3}
        return snapshot(taught(recipes["etf"], settings).model)

    before = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(weights, (1, 2)))
    torch.testing.assert_close(together, [weights(1), weights(2)], rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


def growth_in_a_later_session(recipe):
    """In bytes. Pixels that spill to a file are paged in, so only anonymous memory counts."""

    def anonymous():
        return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    settings = {"backbone.name": "timm:test_vit", "backbone.pretrained": False, "backbone.image_size": 128}
    learner = ckpd.Learner(recipe, settings | {"base.steps": 1, "session.steps": 1, "runtime.cache_mb": 4})
    learner.learn(pairs("a", 40))
    learner.learn(pairs("b", 300))
    before, readings = anonymous(), []
    learner.learn(pairs("c", 8) * 300, callback=lambda _: readings.append(anonymous()))
    return max(readings) - before


def test_a_later_session_keeps_to_the_memory_budget(recipes, monkeypatch):
    """The pixels are 118 MB. The new process returns freed tensors at once, so only those in use count."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 17))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(growth_in_a_later_session, recipes["prototype"]).result() < 40e6
