"""Every ordinary way to save, load or wrap an injected model keeps its training, or is refused with the remedy."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, checkpoint, distance, language_model, mlp, outputs, snapshot, trained


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("part", ["model", "body", "state_dict", "pickle"])
def test_save_pretrained(tmp_path, kind, part):
    model, ids = language_model(kind)
    before = model(ids).logits
    trained(model.base_model if part == "body" else model, ids)
    saved = pickle.loads(pickle.dumps(model)) if part == "pickle" else model
    saved.save_pretrained(tmp_path, **{"state_dict": model.state_dict()} if part == "state_dict" else {})
    again = type(model).from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(again, model(ids).logits, rtol=0, atol=1e-4)
    assert (again - before).abs().max() > 1e-2


@pytest.mark.parametrize("method", ["ckpd", "lora"])
def test_a_checkpoint_whose_files_divide_a_layer_is_refused(tmp_path, method):
    from transformers.trainer_utils import load_sharded_checkpoint

    model, ids = language_model("llama")
    resumed = copy.deepcopy(model)
    ckpd.inject(resumed, trained(model, ids, method=method))
    model.save_pretrained(tmp_path, max_shard_size=1000)
    with pytest.raises(RuntimeError, match=r"another file|lacks"):
        load_sharded_checkpoint(resumed, tmp_path)


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
@pytest.mark.parametrize("original_names", [False, True])
def test_a_checkpoint_under_the_names_of_an_earlier_transformers_resumes(tmp_path, kind, original_names):
    from transformers import AutoModelForImageClassification

    folder, x = checkpoint(tmp_path / "base", kind, "AutoModel", image_size=8, patch_size=4), torch.randn(3, 3, 8, 8)
    model, resumed = (AutoModelForImageClassification.from_pretrained(folder) for _ in range(2))
    before = snapshot(resumed)
    trained(model, x, freeze=True), trained(resumed, -x, freeze=True)
    model.save_pretrained(tmp_path, **{"save_original_format": True} if original_names else {})
    resumed.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert outputs(resumed, x).equal(outputs(model, x))
    torch.testing.assert_close(outputs(type(model).from_pretrained(tmp_path), x), outputs(model, x), rtol=0, atol=1e-4)
    ckpd.eject(resumed)
    assert_unchanged(resumed, before)


@pytest.mark.parametrize("scale", [0.1, 1e-4])
@pytest.mark.parametrize("target", ["original", "merged"])
@pytest.mark.parametrize("method", ["ckpd", "guarded"])
def test_the_plan_from_merge_gives_the_trained_outputs(tmp_path, target, scale, method):
    model, x = mlp(), torch.randn(20, 12)
    original = copy.deepcopy(model)
    trained(model, x, scale, method)
    expected = model(x).detach()
    ckpd.merge(model).save(tmp_path / "plan")
    other = original if target == "original" else model
    ckpd.inject(other, ckpd.Plan.load(tmp_path / "plan"))
    torch.testing.assert_close(other(x), expected, rtol=0, atol=2e-6)
    ckpd.merge(other)
    torch.testing.assert_close(other(x), expected, rtol=0, atol=2e-6)


def test_a_plan_that_was_resumed_still_trains_the_original():
    model, x = mlp(), torch.randn(20, 12)
    original = copy.deepcopy(model)
    trained(model, x)
    ckpd.inject(model, ckpd.merge(model))
    for parameter in ckpd.adapter_parameters(model):
        parameter.data += 0.05
    ckpd.inject(original, ckpd.merge(model))
    torch.testing.assert_close(original(x), model(x))


@pytest.mark.parametrize("remedy", [None, "float", "plan"])
def test_an_update_that_bf16_rounds_away_is_reported_and_can_be_kept(remedy):
    model, x = mlp().bfloat16(), torch.randn(20, 12)
    exact = copy.deepcopy(model).float()
    trained(model, x.bfloat16(), 1e-4)
    expected = copy.deepcopy(model).float()(x)
    assert (expected - exact(x)).abs().max() > 2e-5
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = ckpd.merge(model.float() if remedy == "float" else model)
    assert [str(warning.message).count("% of what was trained") for warning in caught] == [1] * (remedy != "float")
    if remedy == "plan":
        ckpd.inject(exact, plan)
    if remedy:
        torch.testing.assert_close((model if remedy == "float" else exact)(x), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("method", ["ckpd", "lora", "guarded"])
def test_a_plain_model_that_is_loaded_after_inject_takes_effect(assign, method):
    model, other, x = mlp(), mlp(), torch.randn(20, 12)
    trained(model, x, method=method)
    model.load_state_dict(other.state_dict(), assign=assign)
    torch.testing.assert_close(model(x), other(x))
    ckpd.merge(model)
    torch.testing.assert_close(model.state_dict(), other.state_dict())


WRITES = {
    "copy_": lambda layer: layer.weight.copy_(torch.ones_like(layer.weight)),
    "mul_": lambda layer: layer.weight.mul_(2),
    "one row": lambda layer: layer.weight.data[3].zero_(),
    "data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "zeros_": lambda layer: nn.init.zeros_(layer.weight),
    "assigned": lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
    "loaded": lambda layer: layer.load_state_dict({"weight": -layer.weight}, strict=False),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_to_the_weight_takes_effect_and_is_saved(tmp_path, write):
    model, x = mlp(), torch.randn(20, 12)
    original, weight = copy.deepcopy(model), model[0].weight
    trained(model, x, freeze=True)
    assert model[0].weight is weight and weight.equal(original[0].weight)
    ckpd.merge(expected := copy.deepcopy(model))
    WRITES[write](model[0])
    expected[0].weight += model[0].weight - original[0].weight
    assert not model[0].weight.equal(original[0].weight)
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(original, tmp_path)
    ckpd.merge(merged := copy.deepcopy(model))
    for each in (model, merged, original):
        torch.testing.assert_close(each(x), expected(x))


def test_data_parallel_is_refused_with_the_remedy():
    model = mlp()
    trained(model, torch.randn(20, 12))
    with pytest.raises(RuntimeError, match="use DistributedDataParallel"):
        model[0]._replicate_for_data_parallel()


@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_offloading(tmp_path, offload):
    accelerate = pytest.importorskip("accelerate")
    model, x, cpu = mlp(), torch.randn(20, 12), torch.device("cpu")
    untouched = copy.deepcopy(model)
    plan = trained(model, x)
    expected = model(x).detach()
    accelerate.cpu_offload(model, cpu) if offload == "cpu" else accelerate.disk_offload(model, tmp_path, cpu)
    for _ in range(2):
        torch.testing.assert_close(model(x), expected)
    with pytest.raises(ValueError, match="offload afterwards"):
        ckpd.merge(model)
    with pytest.raises(ValueError, match="offload"):
        ckpd.inject(accelerate.cpu_offload(untouched, cpu), plan)


@pytest.mark.filterwarnings("ignore:You are using the legacy", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = mlp().eval(), torch.randn(20, 12)
    trained(model, x)
    before = snapshot(model)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))
    assert_unchanged(model, before)


@pytest.mark.parametrize(("method", "most"), [("ckpd", 1.105), ("lora", 1.053)])
def test_a_model_holds_each_weight_once(method, most):
    model, x = nn.Sequential(nn.Linear(768, 3072, bias=False)).bfloat16(), torch.randn(40, 768).bfloat16()
    b, a = torch.randn(3072, 16) * (method == "ckpd"), torch.randn(16, 768)
    ckpd.inject(model, ckpd.Plan({}, ["0"], {"0": (b, a)}), freeze=True)
    model(x).sum().backward()
    model.zero_grad()
    assert len(pickle.dumps(model)) <= (most + 0.005) * model[0].weight.nbytes
    held = dict(model.named_parameters())
    assert {key: x.data_ptr() for key, x in model.state_dict().items()} == {k: x.data_ptr() for k, x in held.items()}


def through_dcp(model, resumed, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder)
    dcp.load(resumed.state_dict(), checkpoint_id=folder)


ROUTES = {
    "state_dict": lambda model, resumed, _: resumed.load_state_dict(model.state_dict()),
    "keep_vars": lambda model, resumed, _: resumed.load_state_dict(model.state_dict(keep_vars=True)),
    "meta": lambda model, resumed, _: resumed.to("meta").load_state_dict(snapshot(model), assign=True),
    "to_empty": lambda model, resumed, _: resumed.to_empty(device="cpu").load_state_dict(model.state_dict()),
    "dcp": through_dcp,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("onto", ["same plan", "other plan", "other weights"])
def test_resuming(tmp_path, dtype, route, onto):
    model, x = mlp().to(dtype), torch.randn(20, 12, dtype=dtype)
    resumed, original = mlp().to(dtype) if onto == "other weights" else copy.deepcopy(model), snapshot(model)
    plan = trained(model, x, 0.03)
    ckpd.inject(resumed, plan) if onto == "same plan" else trained(resumed, torch.randn_like(x))
    ROUTES[route](model, resumed, tmp_path)
    assert outputs(resumed, x).equal(outputs(model, x))
    ckpd.eject(resumed)
    assert_unchanged(resumed, original)


@pytest.mark.parametrize(("first", "second"), [("ckpd", "lora"), ("guarded", "ckpd"), ("lora", "guarded")])
def test_the_adapters_keys_alone_resume_under_any_plan(first, second):
    model, x = mlp(), torch.randn(20, 12)
    resumed = copy.deepcopy(model)
    trained(model, x, method=first), trained(resumed, -x.flip(1), method=second)
    resumed.load_state_dict({key: x for key, x in model.state_dict().items() if "_adapter" in key}, strict=False)
    assert outputs(resumed, x).equal(outputs(model, x))


def test_b_and_a_without_their_start_are_refused():
    model, x = mlp(), torch.randn(20, 12)
    resumed = copy.deepcopy(model)
    ckpd.inject(resumed, trained(model, x))
    before, alone = snapshot(resumed), {name: p for name, p in model.named_parameters() if p.requires_grad}
    with pytest.raises(RuntimeError, match="lacks its adapter's 'a0', 'b0'"):
        resumed.load_state_dict(alone, strict=False)
    assert_unchanged(resumed, before)
    resumed.load_state_dict(resumed.state_dict() | alone)
    assert outputs(resumed, x).equal(outputs(model, x))


@pytest.mark.parametrize("how", ["state_dict", "save_pretrained"])
def test_a_checkpoint_in_bfloat16_leaves_a_float32_model_its_weights(tmp_path, how):
    from peft import PeftModel

    model, ids = language_model("llama")
    halved, original = copy.deepcopy(model).bfloat16(), copy.deepcopy(model)
    trained(halved, ids, 0.03, freeze=True), trained(model, ids, freeze=True)
    halved.save_pretrained(tmp_path)
    model.load_state_dict(halved.state_dict() if how == "state_dict" else load_file(tmp_path / "model.safetensors"))
    expected = outputs(halved.float(), ids).double()
    effect = distance(outputs(original, ids), expected)
    ckpd.save_adapter(model, tmp_path / "adapter")
    assert all("lora_" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    for each in (model, PeftModel.from_pretrained(copy.deepcopy(original), tmp_path / "adapter")):
        assert distance(outputs(each, ids), expected) < effect / 20
    ckpd.eject(model)
    torch.testing.assert_close(
        model.model.layers[0].mlp.state_dict(), original.model.layers[0].mlp.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_while_disabled_is_an_ordinary_one(duplicate):
    model, x = mlp(), torch.randn(20, 12)
    trained(model, x)
    with ckpd.disabled(model):
        twin = duplicate(model)
    assert twin(x).equal(model(x))
    ckpd.merge(twin)
    torch.testing.assert_close(twin(x), model(x))
