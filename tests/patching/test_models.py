"""`patch` on many kinds of model: near the stock results, on our kernels, and gone after `unpatch`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpd_fast as ckpd
from ckpd_fast.ops.backends import recording
from tests.patching.conftest import FAMILIES, error, step


def outline(model):
    return [(name, type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for name, m in model.named_modules()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_peft_model_keeps_its_results_classes_and_state(build, family):
    model, batch = build(family)
    exact, before, state = step(model, batch), outline(model), copy.deepcopy(model.state_dict())
    report = ckpd.patch(model, [batch])
    assert {"fused LoRA", "int8", "attention"} <= set(report.changed.values()) and 0 < report.error < 0.1
    with recording() as choices:
        found = step(model, batch)
    assert choices["int8_linear"].backend == choices["attention"].backend == "native"
    assert error(found[0], exact[0]) < 5e-3 and 1e-4 < error(found[1], exact[1]) < 0.08
    assert [row[:2] for row in outline(model)] == [row[:2] for row in before]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(step(copy.deepcopy(model), batch)[1], found[1])
    ckpd.unpatch(model)
    assert outline(model) == before and torch.equal(step(model, batch)[1], exact[1])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "t5", "dinov2"])
def test_without_int8_the_results_are_pytorchs(build, family):
    model, batch = build(family)
    exact = step(model, batch)
    report = ckpd.patch(model, [batch], tolerance=0)
    kinds = {"llama": "gated MLP", "gemma3_text": "RMS norm", "gpt2": "GELU", "t5": "RMS norm", "dinov2": "gated MLP"}
    assert kinds[family] in report.changed.values() and not any("int8" in what for what in report.changed.values())
    assert max(map(error, step(model, batch), exact)) < 1e-5


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(build, autocast):
    model, batch = build("llama")
    exact = step(model, batch)
    ckpd.patch(model if autocast else model.bfloat16(), [batch])
    with torch.autocast("cpu", enabled=autocast), recording() as choices:
        found, logits = step(model, batch), model(**batch).logits
    assert choices["int8_linear"].backend == "native" and logits.dtype == torch.bfloat16
    assert error(found[0], exact[0]) < 1e-2 and error(found[1], exact[1]) < 0.1


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_own_transformer(training):
    model = nn.Transformer(32, 2, 1, 1, 64, 0.0, "gelu", batch_first=True).requires_grad_(False).train(training)
    batch = {"src": torch.randn(3, 12, 32), "tgt": torch.randn(3, 9, 32), "tgt_mask": torch.ones(9, 9).triu(1).bool()}
    exact = model(**batch)
    report = ckpd.patch(model, [batch])
    assert not report.left and report.changed["decoder.layers.0.multihead_attn.in_proj"] == "int8"
    assert report.changed["encoder.layers.0.self_attn.out_proj"] == "int8"
    assert 1e-3 < error(model(**batch), exact) < 3e-2
    assert torch.equal(pickle.loads(pickle.dumps(model))(**batch), model(**batch))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_nests_its_padded_input():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    batch = {"src": torch.randn(2, 12, 32), "src_key_padding_mask": torch.arange(12) >= torch.tensor([[12], [7]])}
    with torch.no_grad():
        exact = model(**batch)
        ckpd.patch(model, [batch["src"]])
        assert error(model(**batch), exact) < 3e-2


def test_mamba():
    from transformers import MambaConfig, MambaForCausalLM

    model = MambaForCausalLM(MambaConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2)).eval()
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(100, (2, 20)))
    exact = step(model, batch)
    assert ckpd.patch(model, [batch]).changed["backbone.layers.0.mixer"] == "selective scan"
    with recording() as choices:
        assert max(map(error, step(model.train(), batch), exact)) < 1e-4  # every weight trains, so none is rounded
    assert choices["selective_scan"].backend == "native"


@pytest.mark.parametrize("first", ["patch", "inject"])
def test_our_own_adapters(first):
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)), torch.randn(200, 32)
    plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=4, top_k=None)
    ckpd.inject(exact := copy.deepcopy(model), plan, freeze=True)
    calls = {"patch": lambda: ckpd.patch(model, [x]), "inject": lambda: ckpd.inject(model, plan, freeze=True)}
    calls.pop(first)(), calls.popitem()[1]()
    found, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(m(x).sin().sum(), ckpd.adapter_parameters(m))])
        for m in (model, exact)
    )
    assert 1e-3 < error(found, expected) < 0.08
    ckpd.merge(model)
    with torch.no_grad():
        assert 1e-3 < error(model(x), exact(x)) < 3e-2
        ckpd.unpatch(model)
        assert error(model(x), exact(x)) < 1e-5 and "forward" not in vars(model[0])


class Cancelling(nn.Module):
    """Its output is the small difference of two large ones."""

    def __init__(self):
        super().__init__()
        self.safe, self.wide = nn.Linear(32, 32), nn.Linear(32, 64, bias=False)
        self.wide.weight.data[32:] = self.wide.weight[:32] + 1e-3 * torch.randn(32, 32)

    def forward(self, x):
        first, second = self.wide(x).chunk(2, -1)
        return self.safe(1e3 * (first - second))


@torch.no_grad()
def test_a_layer_that_int8_would_harm_stays_exact():
    model, x = Cancelling(), torch.randn(100, 32)
    exact = model(x)
    ckpd.patch(model, [x], tolerance=None)
    assert error(model(x), exact) > 0.2
    report = ckpd.patch(model, [x])
    assert "too far" in report.left["wide"] and error(model(x), exact) < 0.05 and "too far" in str(report)


def test_what_is_left_is_named():
    class Own(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class FalseGELU(nn.Module):
        def forward(self, x):
            return F.gelu(x).clamp(max=10)

    parts = {"own": Own(32, 32), "act": FalseGELU(), "trains": nn.Linear(32, 32), "narrow": nn.Linear(32, 2)}
    model = nn.ModuleDict(parts | {"unused": nn.Linear(32, 32)}).requires_grad_(False)
    model.trains.requires_grad_(True)
    x = 30 * torch.randn(50, 32)
    report = ckpd.patch(model, [x], forward=lambda _, x: nn.Sequential(*parts.values())(x))
    words = {"own": "of its own", "trains": "trains", "narrow": "narrow", "unused": "do not call"}
    assert set(report.left) == set(words) and all(word in report.left[name] for name, word in words.items())
    assert model.act(x).max() == 10


def test_it_disturbs_nothing_and_a_failure_leaves_the_stock_model():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.GELU())
    loader = torch.utils.data.DataLoader([(torch.randn(32), 0) for _ in range(200)], 20, shuffle=True)
    before, state, random = outline(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    ckpd.patch(model, loader)
    assert torch.equal(torch.get_rng_state(), random) and all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for batches, failure in (
        ([], ValueError),
        (["text"], TypeError),
        (3, TypeError),
        ([torch.ones(2, 5)], RuntimeError),
    ):
        with pytest.raises(failure):
            ckpd.patch(model, batches, tolerance=None)
    assert outline(model) == before


def test_dropout_keeps_its_rate_and_follows_the_seed():
    model, x = nn.Dropout(0.25), torch.ones(300, 300, requires_grad=True)
    assert ckpd.patch(model, [x]).changed == {"": "dropout"}
    torch.manual_seed(1)
    (y := model(x)).sum().backward()
    torch.manual_seed(1)
    assert torch.equal(model(x), y) and torch.equal(x.grad, y) and not torch.equal(model(x), y)
    assert abs(y.mean() - 1) < 0.01 and abs((y == 0).float().mean() - 0.25) < 0.01


def test_a_replica_computes_with_its_own_weights():
    model, x = nn.Linear(32, 32, bias=False).requires_grad_(False), torch.randn(50, 32)
    ckpd.patch(model, [x])
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(32, 32), None
    assert not replica(x).any()


@pytest.mark.gpu
@pytest.mark.parametrize("moved", ["before", "after"])
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu_lora_takes_the_adapter_op_and_nothing_is_rounded(build, moved, autocast):
    model, batch = build("llama")
    on_gpu = {key: value.cuda() for key, value in batch.items()}
    exact = step(copy.deepcopy(model).cuda(), on_gpu)
    report = ckpd.patch(model.cuda() if moved == "before" else model, [batch])
    assert moved == "after" or set(report.changed.values()) == {"fused LoRA"}
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast), recording() as choices:
        found = step(model.cuda(), on_gpu)
    assert set(choices) == {"adapter_linear"} and max(map(error, found, exact)) < (5e-2 if autocast else 2e-3)


@pytest.mark.gpu
def test_on_a_gpu_mamba_takes_the_scan():
    from transformers import MambaConfig, MambaModel

    model = MambaModel(MambaConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2)).cuda()
    report = ckpd.patch(model, [torch.randint(100, (2, 20))])
    assert set(report.changed.values()) == {"selective scan"} and report.error < 3e-3
