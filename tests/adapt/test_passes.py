"""`decompose` on batches, within a memory budget, and without the spectra that nothing needs."""

import weakref

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from ckpd_fast.adapt.decomposition import passes
from ckpd_fast.ops.svd import gram

BUDGET = 6000  # Its share for statistics holds two or three of these layers.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8)) for _ in range(4)))
        self.unused = nn.Linear(8, 8)

    def forward(self, x):
        return self.blocks[0](x + self.blocks(x))  # the first block runs twice


def assert_same(found, expected):
    assert (found.selected, found.skipped) == (expected.selected, expected.skipped)
    torch.testing.assert_close(*((plan.factors, plan.spectra, plan.guards) for plan in (found, expected)))


@pytest.mark.parametrize("budget", [1, BUDGET, 1 << 30])
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": None},
        {"top_k": 3, "adaptive_rank": True},
        {"top_k": 3, "method": "lora"},
        {"top_k": None, "method": "guarded"},
        {"select": ["*.2"], "method": "asvd"},
    ],
    ids=str,
)
def test_batches_give_the_plan_of_their_statistics(options, budget):
    model, batches = Net(), torch.randn(3, 9, 5, 8).unbind()
    stats = ckpd.calibrate(model, batches, scaling="max", method=options.get("method", "ckpd"))
    found = ckpd.decompose(model, iter(batches), 2, memory_budget=budget, calibration={"scaling": "max"}, **options)
    assert_same(found, ckpd.decompose(model, stats, 2, **options))


def test_no_more_statistics_are_held_at_once_than_the_budget_allows(monkeypatch):
    calibrate, made = passes.calibrate, []

    def watched(*arguments, **options):
        assert not any(tensor() is not None for tensor in made)
        stats = calibrate(*arguments, **options)
        tensors = [*stats.covariance.values(), *stats.cross.values()]
        assert sum(tensor.nbytes for tensor in tensors) <= 0.4 * BUDGET
        made.extend(map(weakref.ref, tensors))
        return stats

    monkeypatch.setattr(passes, "calibrate", watched)
    assert len(ckpd.decompose(Net(), [torch.randn(40, 8)], 2, None, memory_budget=BUDGET).selected) == len(made) == 8


def test_spectra_that_nothing_needs_are_not_found(monkeypatch):
    model = Net()
    stats = ckpd.calibrate(model, [torch.randn(40, 8)])
    assert_same(ckpd.decompose(model, stats, 2, 3, spectra=False), ckpd.decompose(model, stats, 2, 3))
    monkeypatch.delattr(gram, "singular_values")
    assert list(ckpd.decompose(model, stats, 2, select=["blocks.1.0"], spectra=False).scores) == ["blocks.1.0"]
    plan = ckpd.decompose(model, stats, 2, None, method="lora", spectra=False)
    assert plan.selected == stats.layers and not plan.scores


def test_statistics_without_matrices_serve_quantize_alone():
    model, batches = Net(), [torch.randn(40, 8)]
    light, whole = ckpd.calibrate(model, batches, matrices=False), ckpd.calibrate(model, batches)
    torch.testing.assert_close((light.mean, light.variance), (whole.mean, whole.variance))
    with pytest.raises(ValueError, match="with their matrices"):
        ckpd.decompose(model, light, 2)
    with pytest.raises(TypeError, match="stats: expected Statistics or a list of batches"):
        ckpd.decompose(model, batches[0], 2)


@pytest.mark.parametrize("layers", [None, ["*"]])
def test_a_language_models_logits_are_left_out_unless_its_output_layer_is_watched(layers):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, rows = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)), []
    model.lm_head.register_forward_hook(lambda *call: rows.append(call[2].shape[1]))
    batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(9, (2, 7)))]
    found, whole = (ckpd.calibrate(model, batches, layers, forward=f) for f in (None, lambda net, batch: net(**batch)))
    assert rows == [7 if layers else 1, 7] and not model._forward_pre_hooks
    torch.testing.assert_close((found.covariance, found.cross), (whole.covariance, whole.cross))
