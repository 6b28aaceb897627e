"""The adapted layer at ViT-B's shapes, against PEFT's LoRA layer and a plain `nn.Linear`."""

import copy

import pytest
import torch
from torch import nn

import ckpd_fast as ckpd
from bench.harness import Peer
from ckpd_fast.ops.adapter import merged
from ckpd_fast.ops.probe import relative_error
from ckpd_fast.runtime import autocast, has_fast_bf16

# The `cifar100` preset gives its adapters 32 images of 197 tokens.
CASES = [(3072, 768, 128), (768, 3072, 256)]


def layers(d_out, d_in, rank, device):
    """A plain layer, and ours with the same function."""
    plain = nn.Sequential(nn.Linear(d_in, d_out)).to(device).requires_grad_(False)
    ours, factors = copy.deepcopy(plain), (0.02 * torch.randn(d_out, rank), 0.02 * torch.randn(rank, d_in))
    ckpd.inject(ours, ckpd.Plan({}, ["0"], {"0": factors}))
    return plain, ours


def describe(device, quick, precision, tokens, d_out, d_in, rank):
    if precision == "bf16" and not has_fast_bf16(device):
        pytest.skip("no bf16 in this device's hardware")
    tokens = tokens or 197 * (8 if quick and device.type == "cpu" else 32)
    x = torch.randn(tokens, d_in, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    return x, f"{tokens} tokens, {d_in} → {d_out}, r = {rank}, {precision}"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("tokens", "shape"), [(None, CASES[0]), (None, CASES[1]), (16, CASES[0])], ids=str)
def test_training(compare, device, quick, precision, tokens, shape):
    peft = pytest.importorskip("peft")
    x, label = describe(device, quick, precision, tokens, *shape)
    plain, ours = layers(*shape, device)
    lora = peft.inject_adapter_in_model(peft.LoraConfig(r=shape[2], target_modules=["0"]), copy.deepcopy(plain))
    grad = torch.randn(len(x), shape[0], device=device).to(x.dtype)
    x.requires_grad_()

    def step(layer):
        with autocast(precision, device):
            y = layer(x)
        return torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], grad)

    def error(gradients):
        b, a = (factor.detach().double() for factor in ckpd.adapter_parameters(ours))
        dy, rows = grad.double(), x.detach().double()
        exact = dy[:16] @ plain[0].weight.double(), dy.T @ (rows @ a.T), (dy @ b).T @ rows
        return max(map(relative_error, (gradients[0][:16], *gradients[1:]), exact))

    compiled = torch.compile(lora)
    compare(
        f"Forward and backward: {label}",
        ours=lambda: step(ours),
        error=error,
        tolerance=1e-5 if precision == "fp32" else 2e-2,
        peers={
            "PEFT LoRA": Peer(lambda: step(lora), "adapter few" if tokens else "adapter"),
            "PEFT LoRA, compiled": Peer(lambda: step(compiled), None if tokens else "adapter compiled")
            if device.type == "cuda"
            else "GPU only",
        },
        flops=4 * len(x) * shape[0] * shape[1] + 8 * len(x) * shape[2] * sum(shape[:2]),
        dtype=x.dtype,
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("shape", CASES, ids=str)
def test_forward(compare, device, quick, precision, shape):
    x, label = describe(device, quick, precision, None, *shape)
    plain, ours = layers(*shape, device)

    @torch.no_grad()
    def forward(layer):
        with autocast(precision, device):
            return layer(x)

    compare(
        f"Forward: {label}",
        ours=lambda: forward(ours),
        error=lambda y: relative_error(y[:16], copy.deepcopy(plain).double()(x[:16].double())),
        tolerance=1e-5 if precision == "fp32" else 2e-2,
        peers={"nn.Linear": Peer(lambda: forward(plain), "adapter forward")},
        flops=2 * len(x) * shape[0] * shape[1],
        dtype=x.dtype,
    )


@pytest.mark.parametrize("shape", [(1536, 384, 32), (3072, 768, 32), (3072, 768, 128)], ids=str)
@pytest.mark.parametrize("tokens", [16, 64, 256, 512, 1024, 2048, 8192])
def test_boundary(compare, device, quick, shape, tokens):
    """The route that we take beside the other one: never forming W' + BA, or forming it first."""
    if device.type == "cpu" and (quick or tokens > 2048 or shape[1:] == (768, 32)):
        pytest.skip("left out on a CPU")
    d_out, d_in, rank = shape
    x = torch.randn(tokens, d_in, device=device).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    layer = [torch.randn(size, device=device) / 30 for size in ((d_out, d_in), (d_out, rank), (rank, d_in))]
    if x.is_cuda:
        from ckpd_fast.kernels import adapter

        def merging(x, frozen, b, a, bias):
            return nn.functional.linear(x, adapter.merge(frozen, b, a, x.dtype), bias)

        fuses, routes = adapter.fuses(tokens, d_out * d_in, rank, x.dtype), (merging, adapter.fused)
    else:
        fuses, routes = not merged.many_tokens(tokens, d_out, d_in), (merged.at_once, merged.through_rank)
    names = "merged", "fused" if x.is_cuda else "through the rank"
    compare(
        f"Boundary: {tokens} tokens, {d_in} → {d_out}, r = {rank}; ours is {names[fuses]}",
        ours=lambda: routes[fuses](x, *layer, None),
        error=lambda y: relative_error(y[:16], x[:16].double() @ (layer[0] + layer[1] @ layer[2]).double().T),
        tolerance=2e-2 if x.is_cuda else 1e-5,
        peers={names[not fuses]: Peer(lambda: routes[not fuses](x, *layer, None))},
    )
