"""Adapter folders, state dicts and pickles of trained models, as releases 0.1 and 0.2 wrote them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckpd_fast as ckpd

STORED = Path(__file__).parent / "v1" / "adapted"
ORIGINAL, OUTPUTS = (load_file(STORED / f"{name}.safetensors") for name in ("original", "outputs"))


def original():
    model = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 5))
    model.load_state_dict(ORIGINAL)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["folder", "state_dict", "adapters of a state_dict", "pickle"])
def test_it_gives_the_same_outputs_and_can_be_saved_and_ejected(tmp_path, form):
    model, state = original(), load_file(STORED / "state.safetensors")
    if form == "folder":
        ckpd.load_adapter(model, STORED / "folder", freeze=True)
    elif form == "pickle":
        model = torch.load(STORED / "model.pt", weights_only=False)
    else:
        ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [torch.randn(9, 6)]), 2, None), freeze=True)
        whole = form == "state_dict"
        model.load_state_dict({key: x for key, x in state.items() if whole or "_adapter" in key}, strict=whole)
    model.load_state_dict(model.state_dict())
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(again := original(), tmp_path)
    for each in (model, again):
        torch.testing.assert_close(each(OUTPUTS["x"]), OUTPUTS["y"])
    ckpd.eject(model)
    torch.testing.assert_close(model.state_dict(), ORIGINAL, rtol=0, atol=0)


LATER = STORED.with_name("adapted-0.2")
EXPECTED = load_file(LATER / "outputs.safetensors")


def assert_saves_and_ejects(model, name, folder, before=ORIGINAL):
    ckpd.save_adapter(model, folder)
    ckpd.load_adapter(again := original(), folder)
    for each in (model, again):
        torch.testing.assert_close(each(OUTPUTS["x"]), EXPECTED[name])
    ckpd.eject(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    if before:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("stored", ["ckpd", "lora"])
@pytest.mark.parametrize("plan", ["ckpd", "lora", "another"])
def test_a_state_dict_of_release_0_2_resumes_under_any_plan(tmp_path, stored, plan):
    model = original()
    another = ckpd.decompose(model, ckpd.calibrate(model, [torch.randn(9, 6)]), 2, None)
    ckpd.inject(model, another if plan == "another" else ckpd.Plan.load(LATER / f"{plan}-plan.safetensors"))
    model.load_state_dict(load_file(LATER / f"{stored}-state.safetensors"))
    assert_saves_and_ejects(model, stored, tmp_path)


@pytest.mark.parametrize("stored", ["ckpd", "lora"])
@pytest.mark.parametrize("onto", ["other weights", "meta"])
def test_it_also_resumes_without_the_original_weights(stored, onto):
    model = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 5))
    ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [torch.randn(9, 6)]), 2, None))
    model.to("meta" if onto == "meta" else "cpu")
    model.load_state_dict(load_file(LATER / f"{stored}-state.safetensors"), assign=onto == "meta")
    torch.testing.assert_close(model(OUTPUTS["x"]), EXPECTED[stored])


def test_its_weights_in_bfloat16_leave_a_float32_model_its_own():
    model, state = original(), load_file(LATER / "ckpd-state.safetensors")
    ckpd.inject(model, ckpd.Plan.load(LATER / "lora-plan.safetensors"))
    model.load_state_dict({key: x.bfloat16() if key.endswith("weight") else x for key, x in state.items()})
    torch.testing.assert_close(model(OUTPUTS["x"]), EXPECTED["ckpd"], rtol=0, atol=2e-2)
    ckpd.eject(model)
    torch.testing.assert_close(model.state_dict(), ORIGINAL, rtol=0, atol=0)


def test_its_adapters_alone_load_beside_their_plan(tmp_path):
    model, state = original(), load_file(LATER / "ckpd-state.safetensors")
    ckpd.inject(model, torch.load(LATER / "plan.pt", weights_only=False))
    model.load_state_dict(model.state_dict() | {key: x for key, x in state.items() if "_adapter" in key})
    assert_saves_and_ejects(model, "ckpd", tmp_path)


def test_pickles_of_release_0_2(tmp_path):
    resumed, head, tokens, stats = (
        torch.load(LATER / f"{name}.pt", weights_only=False)
        for name in ("resumed", "head-in-int8", "tokens", "statistics")
    )
    assert_saves_and_ejects(resumed, "resumed", tmp_path, before=None)
    assert 0 < (head(OUTPUTS["x"]) - EXPECTED["head"]).norm() < 0.03 * EXPECTED["head"].norm()
    ckpd.dequantize(head)
    assert len(ckpd.adapter_parameters(head)) == 4
    assert_saves_and_ejects(head, "head", tmp_path)
    torch.testing.assert_close(tokens(torch.arange(10)[None]), EXPECTED["tokens"])
    ckpd.merge(tokens)
    torch.testing.assert_close(tokens(torch.arange(10)[None]), EXPECTED["tokens"])
    assert ckpd.decompose(original(), stats, 2, None).selected


def test_trained_tokens_of_release_0_2():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=10, tie_word_embeddings=True, **sizes)), torch.arange(10)[None]
    model.load_state_dict(before := load_file(LATER / "llama-original.safetensors"))
    ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [ids]), 2, select=["*.q_proj"]), tokens=[3, 7])
    model.load_state_dict(load_file(LATER / "llama-state.safetensors"))
    torch.testing.assert_close(model(ids).logits, EXPECTED["llama"])
    ckpd.eject(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
