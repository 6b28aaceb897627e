"""Calibration names each weight matrix that it passes over."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import ckpd_fast as ckpd
from tests.adapt.oracle import checkpoint


def assert_all_named(model, stats):
    names = {*stats.layers, *stats.skipped}
    for name, parameter in model.named_parameters():
        assert parameter.ndim < 2 or {name, name.removesuffix(".weight"), name.removesuffix("_weight")} & names, name


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_stacked_experts(tmp_path, kind):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 2}
    model, ids = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, kind, **sizes)), torch.randint(30, (3, 7))
    assert_all_named(model, stats := ckpd.calibrate(model, [ids]))
    stacked = "model.layers.0.mlp.experts.down_proj"
    assert "no linear layer" in ckpd.decompose(model, stats, 2, None).skipped[stacked]
    assert set(ckpd.calibrate(model, [ids], ["*.down_proj", "*.q_proj"]).skipped) == {stacked}
    with pytest.raises(ValueError, match="cannot be adapted: it is a parameter"):
        ckpd.calibrate(model, [ids], [stacked])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.sound, self.memory = nn.Conv2d(4, 4, 1), nn.Conv1d(4, 4, 3), nn.GRU(4, 4)
        self.linear = nn.Linear(4, 4)
        self.linear.table = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.linear(x)


def test_convolutions_recurrent_layers_and_bare_parameters():
    model, x = Mixed(), torch.randn(5, 4)
    assert_all_named(model, stats := ckpd.calibrate(model, [x]))
    assert "convolutions=True" in stats.skipped["image"]
    assert ckpd.calibrate(model, [x], ["linear"]).layers == ["linear"]
