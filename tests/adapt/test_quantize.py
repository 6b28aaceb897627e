"""`quantize` and `dequantize` beside everything else that is done to a model."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ckpd_fast as ckpd
from ckpd_fast.ops.backends import recording


def error(found, exact):
    return float(((found - exact).norm() / exact.norm()).detach())


@pytest.fixture
def x():
    return torch.randn(6, 20, 48) + 1


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(48, 128), nn.GELU(), nn.Linear(128, 48), nn.LayerNorm(48), nn.Linear(48, 32))


@pytest.fixture
def stats(model, x):
    return ckpd.calibrate(model, [x])


def adapt(model, stats):
    ckpd.inject(model, ckpd.decompose(model, stats, rank=4, top_k=2), freeze=True)


def gradients(model, run):
    return torch.cat([g.flatten() for g in torch.autograd.grad(run().sin().sum(), ckpd.adapter_parameters(model))])


@torch.no_grad()
def test_outputs_are_rounded_while_the_stored_weights_stay_exact(model, stats, x):
    exact, weights = model(x), copy.deepcopy(model.state_dict())
    ckpd.quantize(model, stats)
    with recording() as choices:
        assert 1e-3 < error(model(x), exact) < 2e-2
    assert choices["int8_linear"].backend == "native"
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
    ckpd.dequantize(model)
    assert torch.equal(model(x), exact) and type(model[0]) is nn.Linear and not list(model.buffers())


def test_it_works_before_and_after_inject(model, stats, x):
    first, second = copy.deepcopy(model), copy.deepcopy(model)
    ckpd.quantize(first, stats)
    for each in (model, first, second):
        adapt(each, stats)
    ckpd.quantize(second, stats)
    exact, *found = (gradients(each, lambda each=each: each(x)) for each in (model, first, second))
    assert torch.equal(*found) and 1e-3 < error(found[0], exact) < 3e-2
    ckpd.dequantize(first)
    assert torch.equal(gradients(first, lambda: first(x)), exact)


def test_training_merges_and_saves_into_the_exact_weights(model, stats, x, tmp_path):
    original, target = copy.deepcopy(model), torch.randn(32)
    ckpd.quantize(model, stats)
    adapt(model, stats)
    optimizer, losses = torch.optim.Adam(ckpd.adapter_parameters(model), 1e-2), []
    for _ in range(30):
        losses.append((model(x) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    with torch.no_grad():
        with ckpd.disabled(model):
            assert error(model(x), original(x)) < 2e-2
        trained = model(x)
        ckpd.save_adapter(model, tmp_path)
        ckpd.load_adapter(original, tmp_path)
        ckpd.merge(original)
        ckpd.merge(model)
        torch.testing.assert_close(model.state_dict(), original.state_dict())
        # The outputs are now nearly constant, and only what varies is rounded.
        assert 1e-4 < error(model(x), original(x)) < 2e-2 and error(model(x), trained) < 3e-2


@torch.no_grad()
def test_loaded_weights_are_the_ones_applied(model, stats, x):
    other = copy.deepcopy(model)
    other[2].reset_parameters()
    ckpd.quantize(model, stats)
    model(x)
    model.load_state_dict(other.state_dict())
    assert error(model(x), other(x)) < 2e-2


def test_weights_that_train_get_their_exact_gradients(model, stats, x):
    exact = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    ckpd.quantize(model, stats)
    torch.testing.assert_close(torch.autograd.grad(model(x).sum(), list(model.parameters())), exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, stats, x, reentrant):
    ckpd.quantize(model, stats)
    adapt(model, stats)
    expected = gradients(model, lambda: model(x.requires_grad_()))
    checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    assert torch.equal(torch.cat([p.grad.flatten() for p in ckpd.adapter_parameters(model)]), expected)


def test_torch_compile_takes_the_whole_model_and_runs_our_kernel(model, stats, x):
    ckpd.quantize(model, stats)
    adapt(model, stats)
    compiled = torch.compile(model, fullgraph=True)
    with recording() as choices:
        found = gradients(model, lambda: compiled(x))
    assert choices["int8_linear"].backend == "native"
    assert error(found, gradients(model, lambda: model(x))) < 5e-3


def test_an_export_has_the_exact_weights_and_none_of_our_ops(model, stats, x):
    exact = model.requires_grad_(False)(x)
    ckpd.quantize(model, stats)
    program = torch.export.export(model, (x,))
    assert "ckpd_fast" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), exact)


def test_a_quantized_model_calibrates(model, stats, x):
    ckpd.quantize(model, stats)
    again = ckpd.calibrate(model, [x])
    assert again.layers == stats.layers and error(again.covariance["4"], stats.covariance["4"]) < 2e-2


@torch.no_grad()
def test_gpt2s_transposed_layers():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)).eval()
    batch = {"input_ids": torch.randint(50, (4, 12))}
    exact = model(**batch).last_hidden_state
    ckpd.quantize(model, ckpd.calibrate(model, [batch]))
    assert 1e-4 < error(model(**batch).last_hidden_state, exact) < 2e-2


def test_layers_that_stay_in_floating_point_are_named():
    model = nn.TransformerEncoderLayer(32, 2, 64)
    with pytest.warns(RuntimeWarning, match=r"self_attn\.in_proj.*self_attn\.out_proj.* stay in floating point"):
        ckpd.quantize(model, ckpd.calibrate(model, [torch.randn(5, 3, 32)], batch_dim=1))


def test_statistics_that_do_not_fit_are_refused_and_nothing_changes(model, stats):
    with pytest.raises(ValueError, match="calibrate again"):
        ckpd.quantize(model, replace(stats, mean={}, variance={}))
    with pytest.raises(ValueError, match="has no layer"):
        ckpd.quantize(model[:3], stats)
    model[4] = nn.Linear(50, 32)
    with pytest.raises(ValueError, match="48 input channels for layer '4', which has 50"):
        ckpd.quantize(model, stats)
    assert not list(model.buffers())
