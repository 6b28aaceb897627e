"""Our attention, activations, norm and dropout mask against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from ckpd_fast.ops import attention, last_choices
from ckpd_fast.ops.blocks import ACTIVATIONS, activation, attending, dropout_mask, rms_norm
from ckpd_fast.ops.bridges import abi
from ckpd_fast.ops.probe import largest_error

on_each_cpu_build = pytest.mark.parametrize("native", abi.INSTRUCTION_SETS, indirect=True)


@on_each_cpu_build
@pytest.mark.parametrize(
    ("tokens", "channels", "size"), [(2, 16, 1), (17, 48, 1), (48, 64, 1), (65, 64, 3), (131, 80, 1)]
)
def test_native_attention(native, tokens, channels, size):
    q, k, v = size * torch.randn(2, tokens, 3, 3, channels).permute(2, 0, 3, 1, 4)
    inputs = [q, k.contiguous(), v.mT.contiguous().mT]
    assert (
        largest_error(attention, inputs, native, "native")
        < 3 * largest_error(attention, inputs, native, "reference") + 1e-6
    )
    assert torch.equal(attention(q, k, v, backend="native")[1:], attention(q[1:], k[1:], v[1:], backend="native"))


@on_each_cpu_build
def test_native_attention_passes_on_nan(native):
    q, k, v = torch.randn(3, 2, 1, 9, 16)
    k[0, 0, 8, 3] = torch.nan
    found = attention(q, k, v, backend="native")
    assert found[0].isnan().all() and found[1].isfinite().all()


def padding(queries, keys):
    return (torch.arange(keys) < torch.tensor([keys, keys // 3])[:, None])[:, None, None]


def blind_rows(queries, keys):
    return (torch.rand(2, 1, queries, keys) < 0.7).index_fill(2, torch.tensor([0, queries - 1]), False)


MASKS = {
    "causal": lambda queries, keys: None,
    "padding": padding,
    "causal and left padding": lambda queries, keys: padding(queries, keys).flip(3).expand(2, 1, queries, keys).tril(),
    "window": lambda queries, keys: torch.ones(queries, keys, dtype=torch.bool).tril(3).triu(-9),
    "blind rows": blind_rows,
    "bias": lambda queries, keys: torch.randn(4, keys, queries).mT,
    "least float": lambda queries, keys: ~padding(queries, keys) * torch.finfo(torch.float32).min,
    "by query": lambda queries, keys: torch.randn(queries, 1),
}


@on_each_cpu_build
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(("queries", "keys", "heads"), [(150, 150, 2), (7, 91, 4), (80, 19, 1)])
def test_native_attention_with_masks_and_grouped_heads(native, kind, queries, keys, heads):
    mask = MASKS[kind](queries, keys)

    def masked(q, k, v, backend):
        wide = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        return attention(q, k, v, wide, is_causal=mask is None, scale=0.2, enable_gqa=True, backend=backend)

    inputs = [torch.randn(2, 4, queries, 32), *torch.randn(2, 2, heads, keys, 32)]
    assert largest_error(masked, inputs, native, "native") < 3e-6


@on_each_cpu_build
@pytest.mark.parametrize("causal", [False, True])
def test_native_attention_with_dropout(native, causal, monkeypatch):
    keep = torch.rand(2, 2, 75, 75) < 0.75
    monkeypatch.setattr(attending, "dropout_mask", lambda *_: keep)

    def dropped(q, k, v, backend):
        if backend == "native":
            return attention(q, k, v, None, 0.25, causal, backend=backend)
        scores = q @ k.mT / 4 + (torch.full((75, 75), -torch.inf).triu(1) if causal else 0)
        return (scores.softmax(-1) * keep / 0.75) @ v

    assert largest_error(dropped, list(torch.randn(3, 2, 2, 75, 16)), native, "native") < 3e-6


def test_compiled_attention_gives_the_eager_results():
    inputs = [torch.randn(2, 4, 20, 16), *torch.randn(2, 2, 2, 20, 16)]
    masked = partial(attention, attn_mask=padding(20, 20), enable_gqa=True)
    graphs = []
    torch.compile(masked, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(*inputs)
    assert "ckpd_fast.attention" in graphs[0]
    compiled = torch.compile(masked, fullgraph=True, backend="aot_eager")
    assert largest_error(compiled, inputs, torch.device("cpu"), "auto") < 3e-6


def test_attention_that_the_kernel_cannot_take_goes_to_pytorch():
    q = torch.randn(2, 2, 9, 16)
    for arguments in ((q[0], q[0], q[0]), (q, q, q[..., :8]), (q, q, q, torch.randn(9, 9, requires_grad=True))):
        assert torch.equal(attention(*arguments), F.scaled_dot_product_attention(*arguments))
        assert last_choices()["attention"].backend == "reference"
    with pytest.raises(ValueError, match="enable_gqa"):
        attention(q.repeat(1, 2, 1, 1), q, q)
    with pytest.raises(RuntimeError, match="size"):
        attention(q, q, q, torch.ones(9, 8, dtype=torch.bool))


@on_each_cpu_build
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_native_activations(native, kind):
    x = torch.cat([torch.linspace(-12, 12, 70001), torch.tensor([-1e30, 0.0])]).requires_grad_()
    exact = x.detach().double().requires_grad_()
    (found := activation(x, kind=kind, backend="native")).sum().backward()
    (expected := ACTIVATIONS[kind](exact)).sum().backward()
    torch.testing.assert_close(found.double(), expected, rtol=1e-7 if kind == "gelu" else 3e-7, atol=3e-7)
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=0, atol=6e-7)
    assert activation(torch.tensor([torch.nan]), kind=kind, backend="native").isnan()
    assert largest_error(partial(activation, kind=kind), list(torch.randn(2, 5, 77)), native, "native") < 1e-6


@on_each_cpu_build
@pytest.mark.parametrize("shape", [(3, 5, 64), (700, 77), (3,)])
def test_native_rms_norm(native, shape):
    weight = torch.randn(shape[-1])

    def norm(x, backend):
        return rms_norm(x, weight.to(x), 1e-3, backend=backend)

    assert largest_error(norm, [torch.randn(shape)], native, "native") < 1e-6


@on_each_cpu_build
def test_native_dropout_masks_are_fair_independent_and_seeded(native):
    first, second = (dropout_mask(torch.empty(0), (31, 2**15), 0.1).float() for _ in range(2))
    assert abs(first.mean() - 0.9) < 1.5e-3
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(64, 1)):
        assert torch.stack([first.flatten(), other.flatten()]).corrcoef()[0, 1].abs() < 5e-3
    torch.manual_seed(0)
    assert torch.equal(dropout_mask(torch.empty(0), (31, 2**15), 0.1), first.bool())


def test_second_derivatives():
    def penalty(x, backend):
        y = rms_norm(activation(x, x, kind="silu", backend=backend), torch.ones(16).to(x), 1e-3, backend=backend)
        y = (
            attending._spelled_out(None, None, True, 0.25, 1, y, y, x)
            if backend == "reference"
            else attention(y, y, x, is_causal=True)
        )
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

    assert largest_error(penalty, [torch.randn(1, 2, 9, 16)], torch.device("cpu"), "native") < 1e-4
