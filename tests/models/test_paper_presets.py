"""Each of the paper's presets loads the published weights, with their activation and preprocessing."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from ckpd_fast.config.loading import load_config
from ckpd_fast.data.decoding import Preprocess
from ckpd_fast.state import initial_state

pytestmark = pytest.mark.weights


def backbone_of(suffix):
    configs = [
        load_config(f"{name}{suffix}", {"runtime.device": "cpu"}) for name in ("cifar100", "cub200", "miniimagenet")
    ]
    assert len({config.backbone for config in configs}) == 1
    return initial_state(configs[0]).classifier.backbone


def test_clip():
    backbone, x = backbone_of(""), torch.linspace(-3, 3, 13)
    published = load_file(hf_hub_download("timm/vit_base_patch16_clip_224.openai", "open_clip_model.safetensors"))
    assert all(value.equal(published[f"visual.{key}"].float()) for key, value in backbone.net.state_dict().items())
    for block in backbone.blocks:
        torch.testing.assert_close(block.mlp.gelu(x), x * (1.702 * x).sigmoid())
    assert backbone.preprocess == Preprocess(224, "bicubic", 1.0, "round")
    assert backbone.spec.mean + backbone.spec.std == pytest.approx(
        [0.4815, 0.4578, 0.4082, 0.2686, 0.2613, 0.2758], abs=1e-4
    )


def test_imagenet_21k():
    backbone, x = backbone_of("-21k"), torch.linspace(-3, 3, 13)
    published = load_file(hf_hub_download("timm/vit_base_patch16_224.augreg_in21k_ft_in1k", "model.safetensors"))
    assert all(value.equal(published[key]) for key, value in backbone.net.state_dict().items())
    for block in backbone.blocks:
        torch.testing.assert_close(block.mlp.act(x), torch.nn.functional.gelu(x))
    assert backbone.preprocess == Preprocess(224, "bicubic", 0.9, "round")
    assert backbone.spec.mean + backbone.spec.std == [0.5] * 6
