"""Whatever trains is in the adapter folder, whatever wraps the model, and one model can switch among folders."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForSequenceClassification

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, checkpoint, language_model, mlp, outputs, snapshot, train, trained

CLOSE = {"rtol": 0, "atol": 1e-4}
IDS = torch.arange(60).view(5, 12) * 7 % 29 + 1


def assert_loads(folder, original, model, x):
    ckpd.load_adapter(ours := copy.deepcopy(original), folder)
    for loaded in (ours, peft.PeftModel.from_pretrained(copy.deepcopy(original), folder)):
        torch.testing.assert_close(outputs(loaded.eval(), x), outputs(model.eval(), x), **CLOSE)


@pytest.mark.filterwarnings("error::UserWarning:ckpd_fast")
@pytest.mark.parametrize("when", ["by default", "thawed later"])
@pytest.mark.parametrize("kind", ["llama", "batch norm"])
def test_whatever_trains_is_saved(tmp_path, kind, when):
    model, x = language_model(kind) if kind == "llama" else (mlp().insert(1, nn.BatchNorm1d(40)), torch.randn(20, 12))
    original = copy.deepcopy(model)
    ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [x]), 4, 1), freeze=when != "by default")
    optimizer = torch.optim.SGD(
        model.requires_grad_().parameters() if when != "by default" else model.parameters(), 0.3
    )
    getattr(y := model(x), "logits", y).sin().mean().backward()
    optimizer.step()
    model.requires_grad_(False).zero_grad()
    ckpd.save_adapter(model, tmp_path)
    assert_loads(tmp_path, original, model, x)


def test_what_could_train_and_did_not_is_left_out(tmp_path):
    model, ids = language_model("llama")
    trained(model, ids)
    ckpd.save_adapter(model.bfloat16(), tmp_path)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


def test_running_statistics_that_move_in_a_frozen_model_are_saved_and_ejected(tmp_path):
    model, x = mlp().insert(1, nn.BatchNorm1d(40)), torch.randn(20, 12)
    original = copy.deepcopy(model)
    trained(model, x, freeze=True)
    train(model, x)
    ckpd.save_adapter(model, tmp_path)
    assert_loads(tmp_path, original, model, x)
    ckpd.eject(model)
    assert_unchanged(model, original.state_dict())


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch._dynamo.optimize("eager")], ids=["checkpoint", "compile"])
@pytest.mark.parametrize("before", ["calibrate", "inject", "save"])
def test_wrapped_blocks_have_plain_names(tmp_path, wrap, before):
    model, x = nn.Sequential(mlp(), nn.Sequential(nn.Linear(10, 10))), torch.randn(20, 12)
    original, wrapped = copy.deepcopy(model), copy.deepcopy(model)
    wrapped[0] = wrap(wrapped[0])

    def at(stage):
        if stage == before:
            model[0] = wrap(model[0])
        return model

    plan = ckpd.decompose(at("calibrate"), ckpd.calibrate(model, [x]), 4, None)
    ckpd.inject(at("inject"), plan, freeze=True)
    train(model, x)
    kind = type(at("save")[0])
    ckpd.save_adapter(model, tmp_path)
    assert_loads(tmp_path, original, model, x)
    ckpd.load_adapter(wrapped, tmp_path)
    torch.testing.assert_close(outputs(wrapped, x), outputs(model, x), **CLOSE)
    assert type(model[0]).__name__ == type(wrapped[0]).__name__ == kind.__name__ != "Sequential"


def test_torchao_after_inject(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = mlp(), torch.randn(20, 12)
    original = copy.deepcopy(model)
    trained(model, x, freeze=True)
    exact = copy.deepcopy(model)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    # What training added stays exact, beside each rounded W.
    rounded = copy.deepcopy(exact)
    for name, weight in model.named_parameters():
        if hasattr(weight, "dequantize") and type(weight) is not nn.Parameter:
            rounded.get_parameter(name).data.copy_(weight.dequantize())
    assert not rounded(x).equal(exact(x))
    torch.testing.assert_close(model(x), rounded(x), **CLOSE)
    assert model.state_dict().keys() == exact.state_dict().keys()
    ckpd.save_adapter(model, tmp_path)
    assert_loads(tmp_path, original, exact, x)
    with pytest.raises(ValueError, match="call save_adapter"):
        ckpd.merge(model)
    torch.testing.assert_close(model(x), rounded(x), **CLOSE)


def test_tasks_with_other_numbers_of_classes_are_switched(tmp_path):
    base, expected = checkpoint(tmp_path / "base", "bert", "AutoModelForMaskedLM"), {}
    for classes in (10, 12):
        task = AutoModelForSequenceClassification.from_pretrained(base, num_labels=classes)
        trained(task, IDS, freeze=True)
        ckpd.save_adapter(task, tmp_path / str(classes))
        expected[classes] = task(IDS, labels=torch.arange(5)).loss
    model = AutoModelForSequenceClassification.from_pretrained(base)
    before = snapshot(model)
    for classes in (10, 12, 10):
        ckpd.load_adapter(model, tmp_path / str(classes), freeze=True)
        torch.testing.assert_close(model(IDS, labels=torch.arange(5)).loss, expected[classes], **CLOSE)
        assert model.config.num_labels == classes

    # A folder that is refused leaves the very parameters that an optimizer holds.
    config, parameters = tmp_path / "12" / "adapter_config.json", ckpd.adapter_parameters(model)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 3}))
    with pytest.raises(ValueError, match="two adapters"):
        ckpd.load_adapter(model, tmp_path / "12")
    assert list(map(id, ckpd.adapter_parameters(model))) == list(map(id, parameters))
    torch.testing.assert_close(model(IDS, labels=torch.arange(5)).loss, expected[10], **CLOSE)

    train(model, IDS, steps=1)
    with pytest.raises(ValueError, match="unsaved training"):
        ckpd.load_adapter(model, tmp_path / "10")
    ckpd.save_adapter(model, tmp_path / "further")
    ckpd.load_adapter(model, tmp_path / "10")
    ckpd.eject(model)
    assert_unchanged(model, before)
    assert model.num_labels == model.config.num_labels == model.classifier.out_features == 2


def test_tasks_with_other_numbers_of_tokens_are_switched(tmp_path):
    base, expected = checkpoint(tmp_path / "base", "llama"), {}
    for tokens in (34, 27, 30):
        task = AutoModelForCausalLM.from_pretrained(base)
        task.resize_token_embeddings(tokens, mean_resizing=False)
        trained(task, IDS % tokens, freeze=True)
        ckpd.save_adapter(task, tmp_path / str(tokens))
        expected[tokens] = outputs(task, IDS % tokens)
    model = AutoModelForCausalLM.from_pretrained(base)
    for tokens, logits in expected.items():
        ckpd.load_adapter(model, tmp_path / str(tokens))
        torch.testing.assert_close(outputs(model, IDS % tokens), logits, **CLOSE)


def test_patterns_match_the_names_of_an_earlier_transformers(tmp_path):
    base, x = checkpoint(tmp_path / "base", "vit", "AutoModel", image_size=8, patch_size=4), torch.randn(2, 3, 8, 8)
    model = AutoModelForImageClassification.from_pretrained(base)
    query, value = ("q_proj", "v_proj") if "q_proj" in repr(model) else ("query", "value")
    patterns = {"alpha_pattern": {value: 32}, "rank_pattern": {query: 2}}
    config = peft.LoraConfig(r=4, target_modules=[query, value], init_lora_weights=False, **patterns)
    (theirs := peft.get_peft_model(copy.deepcopy(model), config)).save_pretrained(tmp_path)

    def earlier(text):
        text = text.replace("layers.0.attention.", "encoder.layer.0.attention.attention.")
        return text.replace("q_proj", "query").replace("v_proj", "value")

    weights, settings = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file({earlier(key): x.clone() for key, x in load_file(weights).items()}, weights)
    settings.write_text(earlier(settings.read_text()))
    ckpd.load_adapter(model, tmp_path)
    torch.testing.assert_close(outputs(model, x), outputs(theirs, x), **CLOSE)


def test_a_peft_model_is_refused(tmp_path):
    model, x = mlp(), torch.randn(20, 12)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), 4, None)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    for each in (wrapped, model):
        with pytest.raises(ValueError, match="merge_and_unload"):
            ckpd.decompose(each, ckpd.calibrate(each, [x]), 4, None)
        with pytest.raises(ValueError, match="merge_and_unload"):
            ckpd.inject(each, plan)


@pytest.mark.parametrize("method", ["ckpd", "lora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_peft(tmp_path, method, dtype):
    base = checkpoint(tmp_path / "base", "llama")
    model, fresh = (AutoModelForSequenceClassification.from_pretrained(base, dtype=dtype) for _ in range(2))
    ours, before = copy.deepcopy(model), outputs(model, IDS)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [IDS]), 4, None, method=method)
    wrapped = ckpd.to_peft(model, plan)
    assert isinstance(wrapped, peft.PeftModelForSequenceClassification) and outputs(wrapped, IDS).equal(before)

    # To first order, a step does to it what it does to ours.
    ckpd.inject(ours, plan, freeze=True)
    for each in (ours, wrapped):
        each(IDS).logits.float().sin().mean().backward()
        torch.optim.SGD(
            [p for p in each.parameters() if p.requires_grad], 1e-4 if dtype == torch.float32 else 0.01
        ).step()
    after = outputs(wrapped, IDS)
    assert (after - outputs(ours, IDS)).norm() < (0.02 if dtype == torch.float32 else 0.3) * (after - before).norm()

    wrapped.save_pretrained(tmp_path)
    assert all("lora_" in key or "score" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert outputs(peft.PeftModel.from_pretrained(fresh, tmp_path), IDS).equal(after)
    wrapped.load_adapter(tmp_path, "second")
    wrapped.delete_adapter("default")
    wrapped.set_adapter("second")
    assert outputs(wrapped, IDS).equal(after)
    with wrapped.disable_adapter():
        assert outputs(wrapped, IDS).equal(before)
