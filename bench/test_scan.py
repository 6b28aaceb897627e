"""The selective scan, forward and backward."""

import importlib.util
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from bench.harness import Peer
from bench.peers import compiled_scan, jax_scan, loop_scan
from ckpd_fast import ops
from ckpd_fast.ops.probe import relative_error


def mambapy_scan(u, delta, A, B, C, D, delta_bias):
    from mambapy.mamba import MambaBlock

    return MambaBlock.selective_scan(None, u.mT, F.softplus(delta.mT + delta_bias), A, B.mT, C.mT, D).mT


def as_mamba(function, **options):
    return lambda *x: function(*x[:6], delta_bias=x[6], delta_softplus=True, **options)


@pytest.mark.parametrize(
    ("on_gpu_shape", "length", "states", "target"),
    [((64, 4096), 196, 256, "scan short"), ((8, 2048), 2048, 16, "scan long"), ((1, 1536), 2048, 16, None)],
)
def test_scan(compare, device, quick, on_gpu_shape, length, states, target):
    on_gpu = device.type == "cuda"
    if not (on_gpu or target):
        pytest.skip("it shows whether one sequence fills a GPU")
    # A CPU takes a slice of that work, since the peers keep every state.
    batch, channels = on_gpu_shape if on_gpu else (1 if quick else 2, 256)
    u, delta, grad = torch.randn(3, batch, channels, length, device=device)
    B, C = torch.randn(2, batch, states, length, device=device)
    A = -torch.arange(1.0, states + 1, device=device).repeat(channels, 1)
    inputs = [
        x.clone().requires_grad_() for x in (u, delta, A, B, C, A.new_ones(channels), A.new_full((channels,), -4))
    ]

    def both_passes(scan, inputs=inputs, grad=grad):
        y = scan(*inputs)
        return y, *torch.autograd.grad(y, inputs, grad)

    def error(found):
        first = [(x[:1] if x.ndim == 3 else x).detach().double().requires_grad_() for x in inputs]
        exact = both_passes(loop_scan, first, grad[:1].double())
        # The gradients of A, D and the bias sum over the batch, and tests/ops covers them.
        return max(relative_error(x[:1], y) for x, y in zip(found, exact, strict=True) if x.ndim == 3)

    def peer(scan):
        return Peer(partial(both_passes, scan), target)

    if on_gpu and importlib.util.find_spec("selective_scan_cuda"):
        peers = {"mamba-ssm": peer(as_mamba(ops.selective_scan, backend="mamba"))}
    else:
        peers = {
            "PyTorch loop": peer(loop_scan),
            "mambapy": peer(mambapy_scan) if importlib.util.find_spec("mambapy") else "not installed",
            "JAX": Peer(jax_scan(inputs, grad), target) if importlib.util.find_spec("jax") else "not installed",
        } | ({"mamba-ssm": "not installed"} if on_gpu else {})
        for steps in () if quick else (4,) if on_gpu else (4, 14 if length == 196 else 16):
            peers[f"PyTorch loop under torch.compile, {steps} steps fused"] = peer(partial(compiled_scan, steps=steps))
    compare(
        f"Batch {batch}, {channels} channels, length {length}, {states} states",
        ours=partial(both_passes, as_mamba(ops.selective_scan)),
        error=error,
        tolerance=1e-4,
        peers=peers,
        # For each state update, exponentials aside: 5 operations forward, and 17 backward with the recomputation.
        flops=22 * u.numel() * states,
        bytes_moved=8 * u.nbytes + 6 * B.nbytes,
    )
