"""A patched transformers model is the stock model."""

import copy

import pytest
import torch

import ckpd_fast as ckpd
from ckpd_fast.ops.backends import recording

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def mamba(**options):
    from transformers import MambaConfig, MambaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 16, "state_size": 5, "num_hidden_layers": 2, "initializer_range": 0.5}
    return MambaForCausalLM(MambaConfig(**sizes, tie_word_embeddings=False, eos_token_id=None, **options))


@pytest.fixture(params=[{}, {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3}], ids=str)
def models(request):
    stock = mamba(**request.param)
    ckpd.patch_mamba(ours := copy.deepcopy(stock))
    return copy.deepcopy(ours), stock


def prompts(length):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, : length // 2] = 0
    return {"input_ids": torch.randint(1, 50, (2, length)), "attention_mask": mask}


def test_logits_and_gradients(models):
    batch, found = prompts(21), []
    for model in models:
        with recording() as ran:
            output = model.train()(**batch, labels=batch["input_ids"], use_cache=False)
        assert set(ran) == ({"causal_conv1d", "selective_scan"} if model is models[0] else set())
        found.append([output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))])
    torch.testing.assert_close(*found, **CLOSE)


@pytest.mark.parametrize(("length", "beams"), [(1, 1), (2, 1), (9, 1), (9, 2)])
def test_generated_tokens(models, length, beams):
    options = prompts(length) | {"max_new_tokens": 8, "num_beams": beams, "return_dict_in_generate": True}
    with recording() as ran:
        ours, stock = (model.eval().generate(**options, output_logits=True) for model in models)
    assert ours.sequences.equal(stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, **CLOSE)
    if hasattr(pytest.importorskip("transformers").Cache, "is_recording_past"):
        assert {"causal_conv1d_update", "selective_state_update"} <= set(ran)


def test_unpatching_and_refusals_leave_the_stock_model(models):
    ours, stock = models
    ckpd.patch_mamba(ours)
    ckpd.unpatch_mamba(ours)
    batch = prompts(7)
    assert ours(**batch).logits.equal(stock(**batch).logits)
    stock.backbone.layers[1].mixer.activation = "relu"
    with pytest.raises(ValueError, match=r"layers\.1\.mixer' needs hidden_act"):
        ckpd.patch_mamba(stock)
    assert not any("forward" in vars(module) for model in models for module in model.modules())
    with pytest.raises(ValueError, match="no MambaMixer"):
        ckpd.patch_mamba(torch.nn.Linear(2, 2))
