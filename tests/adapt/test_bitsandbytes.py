"""Adapters on a base in 4 or 8 bits, against the same model with those weights unpacked, and against PEFT."""

import copy
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import ckpd_fast as ckpd
from ckpd_fast.adapt import find_layers
from ckpd_fast.adapt.layers.bitsandbytes import keeping_layout
from tests.adapt.oracle import assert_unchanged, checkpoint, distance, outputs, snapshot, train, trained

bnb = pytest.importorskip("bitsandbytes")

IDS = torch.arange(96).view(6, 16) * 7 % 29 + 1
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return checkpoint(
        tmp_path_factory.mktemp("base"), "llama", hidden_size=64, intermediate_size=192, initializer_range=0.1
    )


@pytest.fixture(params=FORMATS)
def load(request, base):
    """Train mode keeps bitsandbytes from rounding the activations too, and this model has no dropout."""
    config = BitsAndBytesConfig(**FORMATS[request.param])
    return lambda **options: AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu", **options
    ).train()


def unpacked(model, base):
    """With each weight read from the outputs of its layer."""
    dense = AutoModelForCausalLM.from_pretrained(base).train()
    for name, layer in find_layers(model).items():
        dense.get_submodule(name).weight.data = layer.owner(torch.eye(layer.owner.in_features)).detach().T.contiguous()
    return dense


def test_calibration_sees_what_the_packed_layers_read(load, base):
    model = load()
    found, expected = (ckpd.calibrate(each, [IDS]) for each in (model, unpacked(model, base)))
    assert found.layers == expected.layers and len(found.layers) == 7
    for field in ("covariance", "cross"):
        for name, tensor in getattr(expected, field).items():
            # In eval mode, an 8-bit layer rounds its input too.
            assert distance(getattr(found, field)[name], tensor.double()) < (0.05 if "8bit" in repr(model) else 1e-4)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("method", ["ckpd", "lora"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_outputs_and_gradients_are_those_of_the_unpacked_model(load, base, method, dropout):
    model = load()
    dense, before, start = unpacked(model, base), snapshot(model), outputs(model, IDS)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [IDS]), 4, None, method=method)
    found = []
    for each in (model, dense):
        ckpd.inject(each, plan, freeze=True, dropout=dropout)
        assert dropout or each is dense or outputs(each, IDS).equal(start)
        torch.manual_seed(1)
        for parameter in ckpd.adapter_parameters(each):
            parameter.data += 0.05 * torch.randn_like(parameter)
        (result := each(IDS, labels=IDS)).loss.backward()
        found.append([result.logits.detach(), *(parameter.grad for parameter in ckpd.adapter_parameters(each))])
    assert all(distance(ours, exact.double()) < 1e-4 for ours, exact in zip(*found, strict=True))
    # No layer holds a floating-point matrix of its weight's size.
    held = (*model.model.layers.buffers(), *model.model.layers.parameters())
    assert max(x.numel() for x in held if x.is_floating_point()) <= 4 * 192
    with ckpd.disabled(model):
        assert outputs(model, IDS).equal(start)
    ckpd.eject(model)
    assert_unchanged(model, before)
    assert model.is_quantized


def test_folders_go_to_peft_and_come_from_it(tmp_path, load, base):
    from peft import LoraConfig, PeftModel, get_peft_model

    model, theirs = load(), get_peft_model(load(), LoraConfig(init_lora_weights=False))
    trained(model, IDS, 0.0, freeze=True)
    train(model, IDS)
    assert distance(outputs(model, IDS), outputs(load(), IDS).double()) > 0.05
    ckpd.save_adapter(model, tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    pairs = [(PeftModel.from_pretrained(load(), tmp_path / "ours").train(), model), (copy.deepcopy(model), model)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        for folder, expected in (("ours", model), ("theirs", theirs)):
            ckpd.load_adapter(loaded := load(), tmp_path / folder)
            pairs.append((loaded, expected))
        ckpd.load_adapter(dense := AutoModelForCausalLM.from_pretrained(base), tmp_path / "ours")
        ckpd.merge(dense)
    pairs.append((dense, PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "ours")))
    for found, expected in pairs:
        assert distance(outputs(found, IDS), outputs(expected, IDS).double()) < 1e-4

    other = AutoModelForCausalLM.from_pretrained(base)
    other.model.layers[0].mlp.up_proj.weight.data.normal_(std=0.1)
    with pytest.raises(ValueError, match="another weight"):
        ckpd.load_adapter(other, tmp_path / "ours")


def test_an_adapter_from_the_unquantised_model_loads(tmp_path, load, base):
    from peft import PeftModel

    trained(dense := AutoModelForCausalLM.from_pretrained(base), IDS, freeze=True)
    ckpd.save_adapter(dense, tmp_path)
    ckpd.load_adapter(model := load(), tmp_path)
    assert (
        distance(outputs(model, IDS), outputs(PeftModel.from_pretrained(load(), tmp_path).train(), IDS).double()) < 1e-4
    )


def test_the_adapter_of_a_quantised_head_is_saved(tmp_path):
    from peft import PeftModel

    folder = checkpoint(tmp_path / "base", "roberta", "AutoModelForSequenceClassification", hidden_size=64)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model, ours, theirs = (AutoModelForSequenceClassification.from_pretrained(folder, **options) for _ in range(3))
    assert "classifier.dense" in trained(model, ids := IDS[:, :12], freeze=True).selected
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(ours, tmp_path)
    # On a CPU with bf16, bitsandbytes would repack PEFT's base for a kernel that rounds, and refuses these widths.
    with keeping_layout(theirs):
        for loaded in (ours, PeftModel.from_pretrained(theirs, tmp_path)):
            assert distance(outputs(loaded, ids), outputs(model, ids).double()) < 1e-4


def test_merge_packs_again_and_says_what_that_costs(load):
    model = load()
    before = snapshot(model)
    trained(model, IDS, 0.0)
    ckpd.merge(model)
    assert_unchanged(model, before)

    trained(model, IDS, 0.01)
    expected = outputs(model, IDS)
    wanted = {
        name: each.owner(torch.eye(each.owner.in_features)).detach().T for name, each in find_layers(model).items()
    }
    with pytest.warns(RuntimeWarning, match="quantising the weights again"):
        plan = ckpd.merge(model)
    assert model.state_dict().keys() == before.keys()
    for name in plan.selected:
        found, first = (each.get_submodule(name)(torch.eye(wanted[name].shape[1])).T for each in (model, load()))
        assert not found.equal(first) and distance(found.detach(), wanted[name].double()) < 0.15
    ckpd.inject(again := load(), plan)
    assert distance(outputs(again, IDS), expected.double()) < 1e-4


def test_bfloat16_has_the_gradients_of_float32(load, base):
    halved, exact = load(dtype=torch.bfloat16), AutoModelForCausalLM.from_pretrained(base)
    for name, layer in find_layers(halved).items():
        exact.get_submodule(name).weight.data = layer.weight.float()
    start, found = outputs(halved, IDS), []
    ckpd.inject(exact, trained(halved, IDS, 0.0, freeze=True), freeze=True)
    assert outputs(halved, IDS).equal(start)
    for model in (halved, exact):
        gradients = torch.autograd.grad(model(IDS, labels=IDS).loss, ckpd.adapter_parameters(model))
        found.append(torch.cat([gradient.flatten() for gradient in gradients]))
    assert distance(found[0], found[1].double()) < 0.05


def test_trainer_trains_and_resumes(tmp_path, load):
    from transformers import Trainer, TrainingArguments

    def run(resume, calibration):
        model = load()
        ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [calibration]), 4, None), freeze=True)
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "gradient_checkpointing": True}
        arguments = TrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True, report_to=[], **options)
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train(resume)
        return model

    expected = outputs(run(None, IDS), IDS).double()
    assert distance(outputs(load(), IDS), expected) > 0.05
    ckpd.save_adapter(resumed := run(str(tmp_path / "checkpoint-1"), IDS[:2]), tmp_path / "adapter")
    ckpd.load_adapter(loaded := load(), tmp_path / "adapter")
    assert all(distance(outputs(each, IDS), expected) < 1e-4 for each in (resumed, loaded))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("saved_first", [False, True])
def test_the_inference_layout_of_some_cpus_is_undone_and_avoided(base, nested, saved_first):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=nested)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    layers = [layer for layer in find_layers(model).values() if layer.packed]
    for layer in layers:
        layer.owner.support_avx512bf16_for_cpu = True
    before = [(layer.parameter.data.clone(), layer.weight.double()) for layer in layers]
    plan = ckpd.decompose(model, ckpd.calibrate(model, [IDS]), 4, 1)
    assert all(layer.owner.support_avx512bf16_for_cpu for layer in layers)
    for weight in (layer.parameter for layer in layers[::2]):
        weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    if saved_first:
        model.state_dict()
    ckpd.inject(model, plan)
    outputs(model, IDS)
    for layer, (packed, weight) in zip(layers, before, strict=True):
        # That layout rounds the scales to bfloat16.
        assert layer.parameter.data.equal(packed) and distance(layer.weight, weight) < 1e-2


def test_save_pretrained_keeps_the_training(tmp_path, load):
    model = load()
    trained(model, IDS, 0.05, freeze=True)
    expected = outputs(model, IDS).double()
    assert distance(outputs(load(), IDS), expected) > 0.05
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu").train()
    assert distance(outputs(again, IDS), expected) < 1e-4
    # Weights that are saved over it later must not get that adapter.
    ckpd.eject(model)
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("adapter_*"))
