"""Our attention and GELU against float64, and which of a model's calls they take."""

import pytest
import torch
import torch.nn.functional as F

from ckpd_fast.ops.backends import recording
from ckpd_fast.ops.blocks import FastBlocks
from ckpd_fast.ops.blocks.routing import attention, gelu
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


@on_each_cpu_build
def test_native_gelu(native):
    x = torch.cat([torch.linspace(-12, 12, 70001), torch.tensor([-1e30, 0.0])]).requires_grad_()
    exact = x.detach().double().requires_grad_()
    (found := gelu(x, backend="native")).sum().backward()
    (expected := F.gelu(exact)).sum().backward()
    torch.testing.assert_close(found.double(), expected, rtol=1e-7, atol=3e-7)
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=0, atol=6e-7)
    assert gelu(torch.tensor([torch.nan]), backend="native").isnan()


def test_calls_with_options_stay_with_pytorch():
    q = torch.randn(2, 2, 9, 16)
    calls = [
        lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True),
        lambda: F.scaled_dot_product_attention(q, q, q, attn_mask=q[..., :9]),
        lambda: F.scaled_dot_product_attention(q, q, q, q[..., :9]),
        lambda: F.gelu(q, approximate="tanh"),
    ]
    with recording() as choices, FastBlocks():
        found = [call() for call in calls]
    assert not choices and all(torch.equal(call(), result) for call, result in zip(calls, found, strict=True))
    with recording() as choices, FastBlocks():
        found = F.gelu(F.scaled_dot_product_attention(q, q, q, attn_mask=None, dropout_p=0.0, scale=0.1))
    assert {name: choice.backend for name, choice in choices.items()} == {"attention": "native", "gelu": "native"}
    torch.testing.assert_close(found, F.gelu(F.scaled_dot_product_attention(q, q, q, scale=0.1)))
