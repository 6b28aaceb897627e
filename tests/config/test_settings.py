"""Every setting changes something: each has a case here, or a test of its own below."""

import json
import math
import shutil
from functools import cache

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast import extend
from ckpd_fast.config.idle import why_idle
from ckpd_fast.config.loading import load_config
from ckpd_fast.config.schema import Config
from ckpd_fast.config.trees import flatten
from ckpd_fast.experiments import run as runs
from ckpd_fast.storage.checkpoint import Checkpoint
from tests.tiny import pairs, write_classes

extend.register_loss("length", lambda rows: rows.summaries.flatten(1)[:, 0].square(), replace=True)

pytestmark = pytest.mark.filterwarnings("ignore:.* no effect")

SHORT = {"base.steps": 3, "session.steps": 3, "data.max_sessions": 2}
PROTOTYPE = {"head": "prototype", "session.means": 0}
SCHEDULE = {
    "epochs": 4,
    "steps": 4,
    "batch": 6,
    "optimizer": "adamw",
    "lr": 0.03,
    "backbone_lr": 0.02,
    "momentum": 0.1,
    "weight_decay": 0.5,
    "warmup": 0.7,
    "clip": 1e-3,
    "augment.crop": 0.5,
    "augment.flip": True,
    "augment.jitter": 0.5,
    "augment.cutout": 0.5,
    "augment.mixup": 1.0,
    "augment.warp": 0.2,
    "losses": {"length": 5},
}
# A value, or a value and the other settings that it needs to matter.
CASES = {
    **{f"{group}.{key}": value for group in ("base", "session") for key, value in SCHEDULE.items()},
    **{f"{group}.augment.views": (2, {f"{group}.augment.crop": 0.5}) for group in ("base", "session")},
    "seed": 1,
    "head": ("prototype", {"session.means": 0}),
    "data.eval": "val",
    "data.base_classes": 3,
    "data.way": 3,
    "data.shot": 2,
    "data.order_seed": 1,
    "data.max_sessions": 1,
    "data.pilot_seed": 1993,
    "rival.shrinkage": (1, PROTOTYPE | {"head": "fecam"}),
    "rival.width": (20, PROTOTYPE | {"head": "ranpac", "rival.width": 30}),
    "base.max_epochs": 0.5,
    "base.max_batch": (16, {"base.epochs": 4, "base.batch": 4}),
    "data.base_images": 4,
    "data.eval_images": 2,
    "backbone.name": ("timm:test_vit", {"backbone.pretrained": False, "backbone.image_size": 16}),
    "backbone.image_size": 8,
    "backbone.crop": 0.5,
    "backbone.pretrained": False,
    "etf.block": "ssm",
    "etf.hidden": 12,
    "etf.width": 12,
    "etf.states": 2,
    "etf.delta_rank": 2,
    "etf.vertices": 12,
    "etf.dr_weight": 3,
    "etf.settled_lr_scale": 0.1,
    "etf.suppress_base": 50,
    "etf.excite_novel": 50,
    "etf.separate": 1,
    "etf.class_weight": 2,
    "etf.shrinkage": 0.5,
    "prototype.shrinkage": (0.1, PROTOTYPE),
    "prototype.debias": (1, PROTOTYPE),
    "prototype.temperature": (2, PROTOTYPE),
    "base.blocks": 2,
    "base.method": "lora",
    "base.start_images": (2, PROTOTYPE),
    "base.minutes": (1e-4, {"base.steps": "auto"}),
    "base.rank": (2, {"base.method": "lora"}),
    "base.drop_patches": (0.5, PROTOTYPE),
    "base.max_patches": (3, PROTOTYPE | {"base.drop_patches": 0.5}),
    "base.drop_until": (0.1, PROTOTYPE | {"base.drop_patches": 0.5}),
    **{f"{group}.stop_loss": (100, {f"{group}.steps": 21}) for group in ("base", "session")},
    "data.exemplars": 2,
    "session.exemplars_mb": (0, {"data.exemplars": 2}),
    "base.seed": 1,
    "base.remember": 3,
    "prototype.between": (1, PROTOTYPE),
    "prototype.between_classes": (20, PROTOTYPE | {"prototype.between": 1}),
    "prototype.recentre": (True, PROTOTYPE),
    "prototype.patch_weight": (0.2, PROTOTYPE),
    "session.replay": 2,
    "session.nearest": (1, PROTOTYPE | {"session.replay": 4}),
    "session.distill": 50,
    "session.full_memory": 50,
    "session.whiten": (1, PROTOTYPE),
    "session.margin": ("auto", PROTOTYPE),
    "adapt.blocks": 1,
    "adapt.fixed_a": True,
    "session.means": 2,
    "session.base_weight": (9, {"data.max_sessions": 3}),
    "session.novel_weight": (9, {"data.max_sessions": 3}),
    "adapt.method": "svd",
    "adapt.rank": 4,
    "adapt.top_k": 2,
    "adapt.select": "uniform",
    "adapt.layers": ["blocks.1.*"],
    "adapt.adaptive_rank": (True, {"adapt.top_k": None}),
    "adapt.dropout": 0.5,
    "adapt.scaling": "max",
    "adapt.damping": 1,
    "runtime.precision": "bf16",
}
OWN_TESTS = (
    {"base.hold_out", "session.exemplars"}
    | {"runtime.cuda_graph", "name", "data.name", "data.root", "data.splits", "data.then", "data.level"}
    | {
        f"runtime.{key}"
        for key in ("device", "eval_precision", "micro_batch", "cache_mb", "compile", "checkpoint_seconds")
    }
)


def test_no_setting_is_left_out():
    assert set(CASES) | OWN_TESTS == set(flatten(Config().model_dump())) | {"base.losses", "session.losses"}


@pytest.fixture(scope="module")
def outcome(recipes, dataset, tmp_path_factory):
    """What a short run learned and scored. It holds nothing that merely repeats the settings."""

    @cache
    def of(settings):
        config = load_config(recipes["etf"], SHORT | {"data.root": str(dataset)} | json.loads(settings))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runs, "inference_cost", lambda _: {})
            results = runs.run(config, out := tmp_path_factory.mktemp("run"))
        weights = ckpd.Learner.load(out / "model").model.state_dict()
        scored = [(session["per_class"], session["scored_images"]) for session in results["sessions"]]
        return scored, [tensor.numpy().tobytes() for tensor in weights.values()]

    return lambda settings: of(json.dumps(settings))


def test_the_outcome_repeats(outcome):
    assert outcome({}) == outcome({"name": "other"})


@pytest.mark.parametrize("key", CASES)
def test_it_changes_the_outcome(outcome, recipes, key):
    value, others = CASES[key] if isinstance(CASES[key], tuple) else (CASES[key], {})
    assert outcome(others | {key: value}) != outcome(others)
    assert why_idle(load_config(recipes["etf"], others | {key: value}), key) is None


def test_the_sources_of_data(outcome, dataset, tmp_path):
    other = shutil.copytree(dataset, tmp_path / "other")
    write_classes(other / "more", "a", 1, first=30).rename(other / "train/a/more")
    for number, labels in enumerate(("ab", "c"), 1):
        (tmp_path / f"session_{number}.txt").write_text("".join(f"{c}/{i}.png\n" for c in labels for i in range(3)))
    assert outcome({"data.root": str(other)}) != outcome({})
    for part in ("train", "test"):
        shutil.copytree(dataset / part, tmp_path / "nested" / part / "letters")
    assert outcome({"data.root": str(tmp_path / "nested"), "data.level": 2}) == outcome({})
    assert list(outcome({"data.splits": str(tmp_path)})[0][-1][0]) == list("abc")
    assert list(outcome({"data.name": "digits", "data.root": None, "data.base_images": 3})[0][-1][0]) == list("012345")


def test_the_name_is_in_the_results(recipes, dataset, tmp_path):
    config = load_config(
        recipes["prototype"], {"name": "mine", "data.root": str(dataset), "data.max_sessions": 1, "base.steps": 0}
    )
    assert runs.run(config, tmp_path)["config"]["name"] == "mine"


def test_the_device(recipes):
    with pytest.raises(ValueError, match="cuda:99 was asked for"):
        ckpd.Learner(recipes["etf"], {"runtime.device": "cuda:99"})


def trained(recipes, settings, **options):
    learner = ckpd.Learner(recipes["prototype"], {"base.steps": 2} | settings)
    learner.learn(pairs("ab", 8), **options)
    return learner


def test_eval_precision(recipes):
    exact, rough = (
        trained(recipes, {"runtime.eval_precision": p}).predict(pairs("a", 1)[0][0]) for p in ("fp32", "bf16")
    )
    assert 0 < abs(exact[0].score - rough[0].score) < 0.1


def test_micro_batch_bounds_what_the_backbone_takes_at_once(recipes):
    learner, sizes = ckpd.Learner(recipes["prototype"], {"base.steps": 2, "runtime.micro_batch": 4}), []
    for block in learner.model.backbone.blocks:
        block.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    learner.learn(pairs("ab", 8))
    learner.evaluate(pairs("ab", 8))
    assert max(sizes) == 4


def test_cache_mb_decides_whether_frozen_stages_run_again(recipes):
    def rows(megabytes):
        learner, sizes = ckpd.Learner(recipes["prototype"], {"base.steps": 5, "runtime.cache_mb": megabytes}), []
        learner.model.backbone.blocks[0].register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
        learner.learn(pairs("ab", 8))
        return sum(sizes)

    assert rows(1) < 2 * 16 < 5 * 16 < rows(0)


def test_compile_runs_the_step_through_the_compiler(recipes, monkeypatch):
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model: compile_(model, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    eager = trained(recipes, {}).model.state_dict()
    assert not graphs
    torch.testing.assert_close(
        trained(recipes, {"runtime.compile": True}).model.state_dict(), eager, rtol=1e-3, atol=1e-3
    )
    assert graphs


@pytest.mark.parametrize(("seconds", "saves"), [(0, 2), (1e6, 0)])
def test_checkpoint_seconds(recipes, tmp_path, monkeypatch, seconds, saves):
    steps = []
    monkeypatch.setattr(Checkpoint, "save", lambda *arguments: steps.append(arguments[-1]))
    trained(recipes, {"runtime.checkpoint_seconds": seconds}, checkpoint=tmp_path / "checkpoint")
    assert len(steps) == saves


def test_the_optimiser_gets_a_linear_warm_up_then_a_cosine(recipes, monkeypatch):
    rates, step = [], torch.optim.SGD.step
    monkeypatch.setattr(
        torch.optim.SGD, "step", lambda self: rates.append([g["lr"] for g in self.param_groups]) or step(self)
    )
    trained(recipes, {"base.steps": 6, "base.warmup": 0.34, "base.lr": 0.02, "base.backbone_lr": 0.001})
    shares = [0.5, 1, 1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]
    torch.testing.assert_close(rates, [[0.02 * share, 0.001 * share] for share in shares])
