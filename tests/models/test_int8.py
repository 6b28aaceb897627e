"""Backbones and whole models in int8: what is stored, what stays as it was, and what a prediction depends on."""

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast import runtime
from ckpd_fast.inference import scoring
from ckpd_fast.models.backbones import Standalone, load_backbone, rebuild_backbone, stands_alone
from ckpd_fast.ops.backends import recording
from ckpd_fast.storage import model_folder
from tests.models.test_backbones import open_clip_folder
from tests.tiny import pairs

CPU = torch.device("cpu")
INT8 = {"runtime.precision": "int8", "runtime.eval_precision": "int8"}


@pytest.fixture(scope="module", params=["dinov2", "dinov2_with_registers", "deit"])
def folder(request, tmp_path_factory):
    """A small model of transformers with one, five or two leading tokens. The first has a gated MLP."""
    from transformers import AutoConfig, AutoModel, ViTImageProcessor

    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    extra = {"intermediate_size": 64} if request.param == "deit" else {"use_swiglu_ffn": request.param == "dinov2"}
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, initializer_range=0.2, **sizes, **extra)
    AutoModel.from_config(config).save_pretrained(folder)
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


@torch.no_grad()
def in_int8(backbone, images):
    with runtime.autocast("int8", CPU):
        return backbone(images)


def test_a_prepared_backbone_rounds_only_when_asked_and_its_scales_are_stored(folder):
    backbone, images = load_backbone(f"hf:{folder}"), torch.rand(9, 3, 16, 16)
    exact = backbone(images)
    backbone.prepare_int8(images)
    assert torch.equal(backbone(images), exact)
    with recording() as choices:
        rounded = in_int8(backbone, images)
    assert choices["int8_linear"].backend == choices["attention"].backend == "native"
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 5e-2
    assert torch.equal(in_int8(backbone, images[3:5]), rounded[3:5])

    stored = backbone.stable_weights(backbone.state_dict(prefix="backbone."))
    holder = torch.nn.ModuleDict({"backbone": rebuild_backbone(backbone.spec)})
    holder.load_state_dict(holder.backbone.own_weights(stored, holder.state_dict()))
    assert torch.equal(in_int8(holder.backbone, images), rounded)
    if stands_alone(backbone.spec):
        torch.testing.assert_close(in_int8(Standalone(backbone.spec, stored), images), rounded)


def test_open_clips_fused_projection_is_rounded_trained_and_stored(tmp_path, monkeypatch):
    backbone = load_backbone(open_clip_folder(tmp_path))
    if isinstance(backbone.blocks[0].attn, torch.nn.MultiheadAttention):
        pytest.skip("this open_clip uses nn.MultiheadAttention, which stays in floating point")
    images = torch.rand(9, 3, backbone.image_size, backbone.image_size)
    exact = backbone(images)
    backbone.prepare_int8(images)
    assert torch.equal(backbone(images), exact)
    rounded, calls, int8_linear = in_int8(backbone, images), [], ckpd.ops.int8_linear
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 5e-2
    again = rebuild_backbone(backbone.spec)
    again.load_state_dict(backbone.state_dict())
    assert torch.equal(in_int8(again, images), rounded)

    with runtime.autocast("int8", CPU):
        stats = ckpd.calibrate(backbone, [images], ["*.in_proj"])
    assert len(stats.layers) == len(backbone.blocks)
    ckpd.inject(backbone, ckpd.decompose(backbone, stats, 4, None), train=[])
    monkeypatch.setattr(ckpd.ops, "int8_linear", lambda *args, **kw: calls.append(args) or int8_linear(*args, **kw))
    target, gradients = torch.randn_like(exact), []
    for precision in ("fp32", "int8"):
        with runtime.autocast(precision, CPU):
            found = torch.autograd.grad((backbone(images) * target).sum(), ckpd.adapter_parameters(backbone))
        gradients.append(torch.cat([gradient.flatten() for gradient in found]))
    assert len(calls) == 4 * len(backbone.blocks)
    assert sum(b is not None for _, _, _, b, _ in calls) == len(backbone.blocks)
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_dropped_patches_leave_the_leading_tokens(folder):
    backbone, images = load_backbone(f"hf:{folder}"), torch.rand(2, 3, 16, 16)
    tokens, order = backbone.advance(images, 0, 1), torch.stack([torch.randperm(16), torch.randperm(16)])
    whole, shuffled = backbone(images), backbone(backbone.drop_patches(tokens, order), 1)
    torch.testing.assert_close(shuffled[:, 0], whole[:, 0])
    torch.testing.assert_close(shuffled[1, 1:], whole[1, 1:][order[1]])
    assert backbone(backbone.drop_patches(tokens, order[:, :5]), 1).shape == (2, 6, 32)


@pytest.fixture(scope="module")
def model(recipes, tmp_path_factory):
    learner = ckpd.Learner(recipes["prototype"], INT8 | {"base.steps": 4, "session.steps": 4})
    learner.learn(pairs("abcd", 6))
    learner.learn(pairs("ef", 3))
    learner.save(folder := tmp_path_factory.mktemp("int8") / "model")
    return learner, folder


def test_scores_survive_saving_and_do_not_depend_on_the_batch(model):
    learner, folder = model
    images = [image for image, _ in pairs("abcdefxyz", 3, first=50)]
    scores = [answer.score for answer in learner.predict(images)]
    loaded = ckpd.Learner.load(folder)
    with recording() as choices:
        alone = [next(iter(loaded.predict([image]))).score for image in images]
    assert choices["int8_linear"].backend == "native" and alone == pytest.approx(scores, abs=1e-5)


def test_close_calls_are_decided_in_fp32(model, monkeypatch):
    state, pixels = model_folder.load(model[1], "cpu"), torch.randint(256, (1500, 3, 16, 16), dtype=torch.uint8)
    exact = state.classifier(pixels / 255).argmax(1)

    def flipped(cache=None):
        ((_, scores),) = scoring.score_chunks(state, pixels.__getitem__, [slice(0, len(pixels))], cache)
        return int((scores.argmax(1) != exact).sum())

    cache = scoring.StageCache(1 << 30, len(pixels), 0)
    settled = flipped()
    assert flipped(cache) == flipped(cache) == settled
    monkeypatch.setattr(scoring, "_CLOSE_CALL", 0)
    monkeypatch.setattr(scoring, "_CLOSE_CALL_IF_UNUSUAL", 0)
    assert 3 * settled < flipped()


@pytest.mark.parametrize("kind", ["noise", "an even background"])
def test_unusual_images_get_the_exact_label_and_verdict_even_if_int8_is_far_off(model, kind, monkeypatch):
    state, pixels = model_folder.load(model[1], "cpu"), torch.randint(256, (300, 3, 16, 16), dtype=torch.uint8)
    memory = state.classifier.memory
    # Either every image is far from the remembered ones, or none is.
    memory.samples = memory.means[memory.owners] + (0 if kind == "noise" else 10)
    if kind == "an even background":
        pixels[:, :, 8:, 8:] = 255
    best, exact = state.classifier(pixels / 255).max(1)
    thresholds, summarise = (best.median() + 1e-4).expand(len(state.classes)), state.classifier.summarise

    def coarse(*arguments):
        features = summarise(*arguments)
        return features + 1e-2 * runtime.int8_enabled() * torch.randn_like(features)

    monkeypatch.setattr(state.classifier, "summarise", coarse)

    def mistakes():
        ((_, scores),) = scoring.score_chunks(state, pixels.__getitem__, [slice(0, 300)], None, thresholds)
        return int(((scores.argmax(1) != exact) | ((scores.amax(1) > thresholds[0]) != (best > thresholds[0]))).sum())

    assert mistakes() == 0
    monkeypatch.setattr(scoring, "_CLOSE_CALL_IF_UNUSUAL", 0)
    assert mistakes() > 0


def test_the_head_scores_only_close_calls_a_second_time(model):
    state, pixels = model_folder.load(model[1], "cpu"), torch.randint(256, (1500, 3, 16, 16), dtype=torch.uint8)
    cache, rows = scoring.StageCache(1 << 30, len(pixels), 0), []
    features = scoring.features_of(state, pixels)
    state.classifier.head.register_forward_hook(lambda _head, _inputs, scores: rows.append(len(scores)))
    ((_, scores),) = scoring.score_chunks(state, pixels.__getitem__, [slice(0, len(pixels))], cache)
    assert rows == [len(pixels), len(cache.exact)] and len(cache.exact) < len(pixels)
    torch.testing.assert_close(scores, state.classifier.head(features))
