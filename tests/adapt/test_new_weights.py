"""Heads and tokens that the base checkpoint lacks train beside the adapters, and are kept or dropped with them."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import ckpd_fast as ckpd
from tests.adapt.oracle import assert_unchanged, checkpoint, mlp, outputs, snapshot, train, trained

IDS = torch.arange(60).view(5, 12) * 7 % 33 + 1
OLD_IDS = IDS % 29 + 1
NEW = {"freeze": True}


def resized(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(34, mean_resizing=False)
    return model


def trainable(model):
    return {name for name, p in model.named_parameters() if p.requires_grad and "_adapter." not in name}


@pytest.fixture(params=["tied tokens", "untied tokens", "head"])
def make(request, tmp_path):
    folder = checkpoint(tmp_path / "base", "llama", tie_word_embeddings=request.param == "tied tokens")
    if request.param == "head":
        return lambda: (AutoModelForSequenceClassification.from_pretrained(folder), OLD_IDS)
    return lambda: (resized(folder), IDS)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_new_tokens_train_and_old_ones_do_not(tmp_path, tied, dtype):
    model = resized(checkpoint(tmp_path / "base", "llama", tie_word_embeddings=tied)).to(dtype)
    before = snapshot(model)
    trained(model, IDS, 0.0, **NEW)
    assert {p for p in model.parameters() if p.requires_grad} == set(ckpd.adapter_parameters(model))
    train(model, IDS)
    ckpd.save_adapter(model, tmp_path)
    assert not any(34 in x.shape for x in load_file(tmp_path / "adapter_model.safetensors").values())
    read = model.lm_head.weight.detach()
    ckpd.merge(model)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied and model.lm_head.weight.equal(read)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert (model.get_parameter(name) != before[name]).any(1).tolist() == [False] * 30 + [True] * 4


def test_trained_rows_get_the_gradient_of_the_whole_table(tmp_path):
    model = resized(checkpoint(tmp_path, "llama", tie_word_embeddings=True))
    plain = copy.deepcopy(model)
    trained(model, IDS, 0.0, freeze=True, tokens=[0, 5, 31])
    ids = IDS.index_fill(1, torch.tensor([3]), 0)
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
    torch.testing.assert_close(ckpd.adapter_parameters(model)[-1].grad, plain.lm_head.weight.grad[[0, 5, 31]])


def test_disabled_copied_and_ejected(tmp_path, make):
    model, ids = make()
    before, start = snapshot(model), outputs(model, ids)
    trained(model, ids, **NEW)
    assert trainable(model)
    after = outputs(model, ids)
    with ckpd.disabled(model):
        with ckpd.disabled(model):
            pass
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        ckpd.save_adapter(model, tmp_path)
        assert outputs(model, ids).equal(start)
    ckpd.load_adapter(loaded := make()[0], tmp_path)
    assert outputs(model, ids).equal(after)
    for twin in (*twins, loaded):
        torch.testing.assert_close(outputs(twin, ids), after, rtol=0, atol=1e-4)
        ckpd.merge(twin)
        torch.testing.assert_close(outputs(twin, ids), after, rtol=0, atol=1e-4)
    model.load_state_dict(snapshot(model))
    ckpd.eject(model)
    assert_unchanged(model, before)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_new_weights_that_are_told_not_to_train_still_travel(tmp_path, make):
    (model, ids), (loaded, _) = make(), make()
    plan = trained(model, ids, freeze=True, train=[])
    assert not trainable(model) and len(ckpd.adapter_parameters(model)) == 2 * len(plan.selected)
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(loaded, tmp_path)
    torch.testing.assert_close(outputs(loaded, ids), outputs(model, ids), rtol=0, atol=1e-4)


def test_save_pretrained_and_resuming(tmp_path, make):
    (model, ids), (resumed, _) = make(), make()
    plain = len(list(model.parameters()))
    ckpd.inject(resumed, trained(model, ids, **NEW), **NEW)
    model.save_pretrained(tmp_path / "saved")
    state = load_file(tmp_path / "saved" / "model.safetensors")
    assert sum(".weight_" not in key for key in state) == plain
    resumed.load_state_dict(state, strict=False)
    for other in (resumed, type(model).from_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(outputs(other, ids), outputs(model, ids), rtol=0, atol=1e-4)


def test_compiled_tokens_and_heads_get_their_gradients(make):
    model, ids = make()
    trained(model, ids, **NEW)
    last = ckpd.adapter_parameters(model)[-1]
    found = [
        torch.autograd.grad(each(ids).logits.sin().sum(), last)
        for each in (model, torch.compile(model, backend="eager"))
    ]
    torch.testing.assert_close(*found)


def test_tying_again_and_offloading_keep_the_training(make):
    from accelerate import cpu_offload

    model, ids = make()
    trained(model, ids, **NEW)
    expected, count = outputs(model, ids), len(list(model.parameters()))
    model.tie_weights()
    assert outputs(model, ids).equal(expected) and len(list(model.parameters())) == count
    cpu_offload(model, torch.device("cpu"))
    for _ in range(2):
        torch.testing.assert_close(outputs(model, ids), expected, rtol=0, atol=1e-4)


def test_only_a_head_that_the_checkpoint_lacks_is_new(tmp_path):
    masked = checkpoint(tmp_path / "masked", "bert", "AutoModelForMaskedLM")
    tuned = checkpoint(tmp_path / "tuned", "bert", "AutoModelForSequenceClassification")
    load, head = AutoModelForSequenceClassification.from_pretrained, {"classifier.weight", "classifier.bias"}
    replaced = load(tuned)
    replaced.classifier = nn.Linear(16, 2)
    for model, options, expected in [
        (load(masked), {}, head),
        (copy.deepcopy(load(masked)), {}, head),
        (load(tuned, num_labels=5, ignore_mismatched_sizes=True), {}, head),
        (replaced, {}, head),
        (load(tuned), {}, set()),
        (copy.deepcopy(load(tuned)), {}, set()),
        (load(masked).requires_grad_(False), {}, head),
        (load(masked), {"train": []}, set()),
    ]:
        trained(model, OLD_IDS, **NEW | options)
        assert trainable(model) == expected


def test_tokens_of_a_model_that_is_not_frozen_travel(tmp_path):
    folder = checkpoint(tmp_path / "base", "llama")
    model, loaded = resized(folder), AutoModelForCausalLM.from_pretrained(folder)
    trained(model, IDS, train=[])
    model.lm_head.weight.data += 0.1 * torch.randn(34, 16)
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(loaded, tmp_path)
    torch.testing.assert_close(outputs(loaded, IDS), outputs(model, IDS), rtol=0, atol=1e-4)


class OwnHead(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.body, self.head = AutoModel.from_pretrained(folder), nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 3))

    def forward(self, ids):
        return self.head(self.body(ids).last_hidden_state.mean(1))


@pytest.mark.parametrize("patterns", [None, [], ["head"]])
def test_a_head_of_ones_own_travels_with_its_running_statistics(tmp_path, patterns):
    folder = checkpoint(tmp_path / "base", "llama")
    model, loaded = OwnHead(folder), OwnHead(folder).eval()
    trained(model, OLD_IDS, freeze=True, train=patterns)
    assert len(trainable(model)) == (0 if patterns == [] else 4)
    train(model, OLD_IDS)
    ckpd.save_adapter(model.eval(), tmp_path)
    ckpd.load_adapter(loaded, tmp_path, freeze=True)
    assert trainable(loaded) == trainable(model)
    torch.testing.assert_close(outputs(loaded, OLD_IDS), outputs(model, OLD_IDS), rtol=0, atol=1e-4)


def test_a_new_head_of_timm_trains():
    import timm

    model = timm.create_model("test_vit", num_classes=5, depth=1, img_size=32)
    trained(model, torch.randn(2, 3, 32, 32), **NEW)
    assert trainable(model) == {"head.weight", "head.bias"}


def test_a_head_that_pytorch_has_just_initialised_trains_and_travels(tmp_path):
    body, x = mlp(), torch.randn(20, 12)
    for parameter in body.parameters():
        parameter.data.normal_(std=0.3)
    model, loaded = (nn.Sequential(copy.deepcopy(body), nn.Linear(10, 3)) for _ in range(2))
    trained(model, x, freeze=True)
    assert trainable(model) == {"1.weight", "1.bias"}
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(loaded, tmp_path)
    torch.testing.assert_close(loaded(x), model(x))
    with pytest.warns(UserWarning, match="found no new head"):
        trained(body, x, freeze=True, train="new")
    assert not trainable(body)


def test_the_end_of_a_block_is_no_head():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 16, 0.0), 3, enable_nested_tensor=False)
    x = torch.randn(20, 2, 12)
    ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [x], ["*.in_proj"]), 2, None), freeze=True)
    assert not trainable(model)


def test_a_weight_that_did_not_travel_is_named(tmp_path):
    model, x = nn.Sequential(mlp(), nn.Linear(10, 3)), torch.randn(20, 12)
    other = nn.Sequential(copy.deepcopy(model[0]), nn.Linear(10, 3))
    trained(model, x, freeze=True)
    ckpd.save_adapter(model, tmp_path)
    with pytest.warns(UserWarning, match=r"other values of '1.weight', '1.bias'"):
        ckpd.load_adapter(other, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "lm_head"}, "train: expected .new. or a list"),
        ({"train": ["lm_head", "hed"]}, "'hed' matches no parameter"),
        ({"train": ["*norm"], "tokens": [30]}, "no id 30"),
        ({"tokens": ["<new>"]}, "tokens: expected a list"),
    ],
)
def test_bad_arguments_change_nothing(tmp_path, options, message):
    model = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, "llama"))
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        trained(model, OLD_IDS, freeze=True, **options)
    assert_unchanged(model, before)
    assert all(parameter.requires_grad for parameter in model.parameters())
