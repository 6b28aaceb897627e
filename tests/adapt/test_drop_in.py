"""What someone who comes from PEFT expects: small adapter files, a frozen base, a way back, and `Trainer`."""

import copy
import json

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from bench.peers import Corda
from tests.adapt.oracle import assert_unchanged, covariance, distance, language_model, mlp, snapshot, trained

CLOSE = {"rtol": 0, "atol": 1e-4}


def convnet():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 6, (2, 3), 2), nn.Conv2d(6, 6, 3, groups=6)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(5, 3, 9, 9)


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(12, 12), mlp()), torch.randn(20, 12)),
    "gpt2": lambda: language_model("gpt2"),
    "llama": lambda: language_model("llama"),
    "attention": lambda: (nn.TransformerEncoderLayer(12, 2, 16, 0.0, batch_first=True), torch.randn(5, 7, 12)),
    "convolutions": convnet,
}


def outputs(model, x):
    return getattr(y := model(x), "logits", y).detach()


@pytest.mark.parametrize("kind", MODELS)
def test_an_adapter_file_gives_the_trained_outputs_here_and_in_peft(tmp_path, monkeypatch, kind):
    from peft import PeftModel

    # The fused path of torch's encoder layer reads past PEFT's wrappers.
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    model, x = MODELS[kind]()
    ours, theirs = copy.deepcopy(model), copy.deepcopy(model)
    trained(model, x, 0.03, freeze=True)
    ckpd.save_adapter(model, tmp_path)
    expected = outputs(model, x)
    assert (expected - outputs(ours, x)).abs().max() > 1e-2
    torch.testing.assert_close(outputs(PeftModel.from_pretrained(theirs, tmp_path), x), expected, **CLOSE)
    ckpd.load_adapter(ours, tmp_path)
    torch.testing.assert_close(outputs(ours, x), expected, **CLOSE)
    ckpd.merge(ours)
    torch.testing.assert_close(outputs(ours, x), expected, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "rank_pattern": {"2": 2}, "alpha_pattern": {"2": 9}}])
def test_a_lora_that_peft_saved_loads(tmp_path, options):
    from peft import LoraConfig, get_peft_model

    model, x = mlp(), torch.randn(20, 12)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["0", "2"], init_lora_weights=False, **options)
    (theirs := get_peft_model(copy.deepcopy(model), config)).save_pretrained(tmp_path)
    ckpd.load_adapter(model, tmp_path)
    torch.testing.assert_close(model(x), theirs(x))


def test_a_folder_that_does_not_fit_changes_nothing(tmp_path):
    model, x = mlp(), torch.randn(20, 12)
    original = copy.deepcopy(model)
    with pytest.raises(ValueError, match="has no adapters"):
        ckpd.save_adapter(model, tmp_path)
    trained(model, x)
    ckpd.save_adapter(model, tmp_path)

    def refused(other, message):
        before = snapshot(other)
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            ckpd.load_adapter(other, tmp_path)
        assert_unchanged(other, before)

    refused(mlp(), "trained on another weight")
    refused(original[:3], "no LoRA of a layer of this model")
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    refused(original, "use_dora")
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(original, "adapter_model.safetensors is damaged")
    config.unlink()
    refused(original, "has no adapter_config.json")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", MODELS)
def test_freeze_disable_and_eject(kind, dtype):
    model, x = MODELS[kind]()
    model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    next(model.parameters()).requires_grad_(False)
    flags, before, start = [p.requires_grad for p in model.parameters()], snapshot(model), outputs(model, x)
    trained(model, x, freeze=True)
    assert {p for p in model.parameters() if p.requires_grad} == set(ckpd.adapter_parameters(model))
    after = outputs(model, x)
    model.load_state_dict(snapshot(model))
    with pytest.raises(ZeroDivisionError), ckpd.disabled(model):
        with ckpd.disabled(model):
            pass
        assert outputs(model, x).equal(start)
        _ = 1 / 0
    assert outputs(model, x).equal(after) and not after.equal(start)
    ckpd.merge(merged := copy.deepcopy(model))
    ckpd.eject(model)
    assert_unchanged(model, before)
    assert [[p.requires_grad for p in m.parameters()] for m in (model, merged)] == [flags, flags]


def test_a_checkpoint_from_another_plan_still_saves_and_ejects(tmp_path):
    model, x = mlp(), torch.randn(20, 12)
    resumed, original = copy.deepcopy(model), copy.deepcopy(model)
    trained(model, x)
    trained(resumed, torch.randn(20, 12))
    resumed.load_state_dict(model.state_dict())
    ckpd.save_adapter(resumed, tmp_path)
    ckpd.eject(resumed)
    assert_unchanged(resumed, original.state_dict())
    ckpd.load_adapter(original, tmp_path)
    torch.testing.assert_close(original(x), model(x))


@pytest.mark.parametrize("shape", [(12, 40), (40, 10), (10, 10)])
def test_ipm_takes_the_largest_components(shape):
    model, x = nn.Sequential(nn.Linear(*shape)), torch.randn(9, 20, shape[0]) * torch.linspace(0.3, 1, shape[0])
    stats = ckpd.calibrate(model, [x], scaling="max")
    ours = torch.mm(*ckpd.decompose(model, stats, 3, None, mode="ipm").factors["0"])
    cov = covariance(x / x.amax((1, 2), keepdim=True), 9)
    cov += 0.01 * cov.diagonal().mean() * torch.eye(shape[0])
    u, s, vh = torch.linalg.svd(model[0].weight.detach().double() @ cov)
    assert distance(ours, u[:, :3] * s[:3] @ vh[:3] @ cov.inverse()) < 1e-4
    (corda := Corda(model, ["0"], 3, "ipm")).preprocess(x)
    assert distance(corda.product("0"), ours.double()) < 1e-3
    for options in ({"mode": "largest"}, {"mode": "ipm", "method": "lora"}):
        with pytest.raises(ValueError, match="mode: "):
            ckpd.decompose(model, stats, 3, None, **options)


@pytest.mark.parametrize("method", ["ckpd", "asvd"])
def test_statistics_add_up_to_one_pass(method):
    model, ids = language_model("llama")
    parts = [ckpd.calibrate(model, [part], method=method) for part in ids.split([1, 3, 2])]
    total, whole = sum(parts), ckpd.calibrate(model, [ids], method=method)
    assert (total.images, total.layers, total.nbytes, total.skipped) == (6, whole.layers, whole.nbytes, whole.skipped)
    for field in ("covariance", "cross", "mean_square", "magnitude"):
        torch.testing.assert_close(getattr(total, field), getattr(whole, field), rtol=1e-4, atol=1e-4)
    for other, options, message in (
        (model, {"scaling": "max"}, "scaling"),
        (model, {"layers": ["*.q_proj"]}, "only one of them"),
        (language_model("llama")[0], {}, "different weights"),
    ):
        with pytest.raises(ValueError, match=message):
            parts[0] + ckpd.calibrate(other, [ids], method=method, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0)},
        {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2)},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
    ids=str,
)
def test_a_convolutions_statistics_give_the_covariance_of_its_output(options):
    model, x = nn.Sequential(nn.Conv2d(3, 5, **options), nn.Conv2d(5, 4, 1)), torch.randn(6, 3, 7, 8)
    stats, weight, y = (
        ckpd.calibrate(model, x.split(4)),
        model[0].weight.detach().flatten(1),
        model[0](x).movedim(1, -1),
    )
    product = stats.cross["0"] if "0" in stats.cross else weight @ stats.covariance["0"]
    assert distance(product @ weight.T, covariance(y - model[0].bias, 6)) < 1e-5
    assert distance(stats.covariance["1"], covariance(y, 6)) < 1e-5


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_resnets_and_convnexts_adapt(name):
    import timm

    model, x = timm.create_model(name, num_classes=5).eval(), torch.randn(4, 3, 64, 64)
    for parameter in model.parameters():
        parameter.data += 0.05
    convolutions = {name for name, m in model.named_modules() if isinstance(m, nn.Conv2d) and m.groups == 1}
    start, plain = outputs(model, x), ckpd.calibrate(model, [x])
    assert not convolutions & set(plain.layers)
    with pytest.raises(ValueError, match="convolutions=True"):
        ckpd.decompose(model, plain, 4, 99)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x], convolutions=True), 4, None)
    assert convolutions <= set(plan.selected)
    ckpd.inject(model, plan, freeze=True)
    assert distance(outputs(model, x), start.double()) < 1e-5
    model(x).square().mean().backward()
    assert all(parameter.grad.any() for parameter in ckpd.adapter_parameters(model))


def test_a_language_models_output_layer_is_left_out_by_default():
    model, ids = language_model("llama")
    plain = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8), nn.Linear(8, 30))
    for each, name in ((model, "lm_head"), (plain, "2")):
        stats = ckpd.calibrate(each, [ids])
        assert name not in stats.layers and "output layer" in ckpd.decompose(each, stats, 2, 1).skipped[name]
        assert ckpd.calibrate(each, [ids], [name]).layers == [name]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_trainer_checkpoints_and_resumes(tmp_path, kind):
    from transformers import Trainer, TrainingArguments

    original, ids = language_model(kind)

    def train(checkpoint):
        model = copy.deepcopy(original)
        ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [ids]), 4, None), freeze=True)
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "gradient_checkpointing": True}
        arguments = TrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True, report_to=[], **options)
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train(checkpoint)
        return model.eval()

    expected = outputs(train(None), ids)
    assert (expected - outputs(original, ids)).abs().max() > 1e-2
    torch.testing.assert_close(
        outputs(type(original).from_pretrained(tmp_path / "checkpoint-4"), ids), expected, **CLOSE
    )
    resumed = train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(outputs(resumed, ids), expected, **CLOSE)
    ckpd.save_adapter(resumed, tmp_path / "adapter")
    ckpd.eject(resumed)
    assert_unchanged(resumed, original.state_dict())
    ckpd.load_adapter(original, tmp_path / "adapter")
    torch.testing.assert_close(outputs(original, ids), expected, **CLOSE)


def test_accelerate_saves_and_restores_its_state(tmp_path):
    from accelerate import Accelerator

    model, x, accelerator = mlp(), torch.randn(20, 12), Accelerator(cpu=True)
    trained(model, x, freeze=True)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(ckpd.adapter_parameters(model), 0.01))

    def step():
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        return outputs(model, x)

    first = step()
    accelerator.save_state(tmp_path)
    second = step()
    accelerator.load_state(tmp_path)
    assert outputs(model, x).equal(first) and step().equal(second) and not first.equal(second)
