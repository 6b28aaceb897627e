"""Every ordinary way to save, load or wrap an injected model keeps its training, or is refused with the remedy."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, language_model, mlp, snapshot, trained


def test_a_state_dict_is_also_the_trained_plain_model():
    model, x = mlp(), torch.randn(20, 12)
    plain = copy.deepcopy(model)
    trained(model, x)
    with pytest.raises(RuntimeError, match="weight_adapter"):
        copy.deepcopy(plain).load_state_dict(model.state_dict())
    plain.load_state_dict(model.state_dict(), strict=False)
    torch.testing.assert_close(plain(x), model(x))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_save_pretrained(tmp_path, kind):
    model, ids = language_model(kind)
    before = model(ids).logits
    trained(model, ids)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(again, model(ids).logits, rtol=0, atol=1e-4)
    assert (again - before).abs().max() > 1e-2


@pytest.mark.parametrize("scale", [0.1, 1e-4])
@pytest.mark.parametrize("target", ["original", "merged"])
def test_the_plan_from_merge_gives_the_trained_outputs(tmp_path, target, scale):
    model, x = mlp(), torch.randn(20, 12)
    original = copy.deepcopy(model)
    trained(model, x, scale)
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


@pytest.mark.parametrize("how", ["load", "assign", "set"])
def test_weights_given_after_inject_take_effect(how):
    model, other, x = mlp(), mlp(), torch.randn(20, 12)
    trained(model, x)
    if how in ("load", "assign"):
        model.load_state_dict(other.state_dict(), assign=how == "assign")
    for name, parameter in other.named_parameters():
        if how == "set":
            setattr(model[int(name[0])], name[2:], nn.Parameter(parameter.detach().clone()))
    torch.testing.assert_close(model(x), other(x))
    ckpd.merge(model)
    torch.testing.assert_close(model.state_dict(), other.state_dict())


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


def test_a_state_dict_has_each_weight_once():
    model = mlp()
    plain = sum(x.numel() for x in model.state_dict().values())
    trained(model, torch.randn(20, 12))
    assert sum(x.numel() for x in model.state_dict().values()) == plain + sum(
        p.numel() for p in ckpd.adapter_parameters(model)
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("onto", ["same plan", "other plan", "other weights"])
def test_resuming_from_a_state_dict(dtype, keep_vars, onto):
    model, x = mlp().to(dtype), torch.randn(20, 12, dtype=dtype)
    resumed, original = mlp().to(dtype) if onto == "other weights" else copy.deepcopy(model), snapshot(model)
    plan = trained(model, x, 0.03)
    ckpd.inject(resumed, plan) if onto == "same plan" else trained(resumed, torch.randn_like(x))
    resumed.load_state_dict(model.state_dict(keep_vars=keep_vars))
    tolerance = 0 if onto == "same plan" or keep_vars else 2 * torch.finfo(dtype).eps
    for index in (0, 2, 4):
        torch.testing.assert_close(resumed[index].weight, model[index].weight, rtol=0, atol=tolerance)
    if onto != "other weights":
        ckpd.eject(resumed)
        assert all(resumed[index].weight.equal(original[f"{index}.weight"]) for index in (0, 2, 4))


def test_factors_that_are_loaded_without_their_weights_are_warned_of():
    model = mlp()
    trained(model, torch.randn(20, 12))
    with pytest.warns(UserWarning, match="right only under the plan"):
        model.load_state_dict({key: x for key, x in model.state_dict().items() if "_adapter" in key}, strict=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_while_disabled_is_an_ordinary_one(duplicate):
    model, x = mlp(), torch.randn(20, 12)
    trained(model, x)
    with ckpd.disabled(model):
        twin = duplicate(model)
    assert twin(x).equal(model(x))
    ckpd.merge(twin)
    torch.testing.assert_close(twin(x), model(x))
