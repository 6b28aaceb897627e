import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, mlp, snapshot


def injected(model, x, **options):
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), 4, None)
    ckpd.inject(model, plan, **options)
    return plan


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2, **options)

    def forward(self, x):
        memory = x if self.attention.kdim == 12 else x[..., :8]
        return self.attention(x, memory, memory, need_weights=False)[0]


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(12, 9)

    def forward(self, x):
        return F.linear(x, self.child.weight) + x @ self.child.weight.T


def gpt2_layer():
    from transformers.pytorch_utils import Conv1D

    return nn.Sequential(Conv1D(30, 12), Conv1D(8, 30))


def open_clip_attention():
    from open_clip.transformer import Attention

    return nn.Sequential(Attention(12, 2))


MODELS = {
    "mlp": (mlp, 3),
    "attention": (Attention, 2),
    "attention, batch first": (lambda: Attention(batch_first=True), 2),
    "attention, separate weights": (lambda: Attention(kdim=8, vdim=8), 4),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(12, 2, 16, 0.0, batch_first=True), 4),
    "parent reads the weight": (ReadsWeight, 1),
    "gpt2": (gpt2_layer, 2),
    "open_clip": (open_clip_attention, 2),
}


@pytest.mark.parametrize("kind", MODELS)
def test_inject_train_merge(device, kind):
    model, x = MODELS[kind][0]().to(device), torch.randn(5, 7, 12, device=device)
    start, keys, types = model(x).detach(), list(model.state_dict()), list(map(type, model.modules()))
    assert len(injected(model, x).selected) == MODELS[kind][1]
    torch.testing.assert_close(model(x), start, rtol=0, atol=1e-5)

    parameters = ckpd.adapter_parameters(model)
    (model(x) * torch.randn_like(start)).sum().backward()
    assert all(parameter.grad.any() for parameter in parameters)
    torch.optim.Adam(parameters, 0.02).step()
    trained = model(x).detach()
    assert (trained - start).abs().max() > 1e-3
    with torch.no_grad():  # attention has a fused path for this
        torch.testing.assert_close(model.eval()(x), trained, rtol=0, atol=1e-5)

    ckpd.merge(model)
    torch.testing.assert_close(model(x), trained, rtol=0, atol=1e-5)
    assert (list(model.state_dict()), list(map(type, model.modules()))) == (keys, types)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_in_selected_layers_only_the_factors_train():
    model = mlp()
    injected(model, torch.randn(20, 12))
    assert {p for p in model.parameters() if p.requires_grad} == set(ckpd.adapter_parameters(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ten_rounds_do_not_drift(dtype):
    model = mlp().to(dtype)
    before = snapshot(model)
    for _ in range(10):
        injected(model, torch.randn(20, 12).to(dtype))
        ckpd.merge(model)
    assert_unchanged(model, before)


def test_misuse_changes_no_weight():
    model, other = mlp(), mlp()
    before, other_before = snapshot(model), snapshot(other)
    plan = injected(model, torch.randn(20, 12))
    with pytest.raises(ValueError, match="already has adapters"):
        ckpd.inject(model, plan)
    with pytest.raises(ValueError, match="made for another weight"):
        ckpd.inject(other, plan)
    assert ckpd.merge(model) is not None and ckpd.merge(model) is None
    assert_unchanged(model, before)
    assert_unchanged(other, other_before)


def test_a_diverged_adapter_is_not_merged():
    model = mlp()
    injected(model, torch.randn(20, 12))
    ckpd.adapter_parameters(model)[-1].data.fill_(torch.nan)
    before = snapshot(model)
    with pytest.raises(ValueError, match="layer '4' has diverged"):
        ckpd.merge(model)
    assert_unchanged(model, before)


def test_copies_and_state_dicts_keep_what_was_trained():
    model, x = mlp(), torch.randn(20, 12)
    fresh = copy.deepcopy(model)
    ckpd.inject(fresh, injected(model, x))
    for parameter in ckpd.adapter_parameters(model):
        parameter.data += 0.1
    fresh.load_state_dict(model.state_dict())
    for twin in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        ckpd.merge(twin)
        torch.testing.assert_close(twin(x), model(x))
    assert len(ckpd.adapter_parameters(model)) == 6


@pytest.mark.hardware
def test_compile_checkpointing_and_autocast(device):
    model, x = mlp().to(device), torch.randn(20, 12, device=device)
    injected(model, x)

    def gradients(forward):
        found = torch.autograd.grad(forward(x).float().square().sum(), ckpd.adapter_parameters(model))
        return torch.cat([gradient.flatten() for gradient in found])

    expected = gradients(model)
    torch.testing.assert_close(gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
    torch.testing.assert_close(gradients(lambda x: checkpoint(model, x, use_reentrant=False)), expected)
    ours = gradients(mixed := torch.autocast(device.type, torch.bfloat16)(model))
    with ckpd.ops.reference_only():
        assert (ours - expected).norm() <= 2 * (gradients(mixed) - expected).norm()


def test_dropout_acts_in_train_mode_only():
    model, x = mlp(), torch.randn(20, 12)
    start = model(x)
    injected(model, x, dropout=0.5)
    assert not torch.allclose(model(x), start, atol=1e-3)
    torch.testing.assert_close(model.eval()(x), start)
