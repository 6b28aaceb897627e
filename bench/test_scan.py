"""The selective scan, forward and backward."""

import importlib.util
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from bench.harness import Peer
from bench.peers import loop_scan, reference_of
from ckpd_fast import ops
from ckpd_fast.ops.probe import relative_error


def mambapy_scan(u, delta, A, B, C, D, delta_bias):
    from mambapy.mamba import MambaBlock

    return MambaBlock.selective_scan(None, u.mT, F.softplus(delta.mT + delta_bias), A, B.mT, C.mT, D).mT


def as_mamba(function, **options):
    return lambda *x: function(*x[:6], delta_bias=x[6], delta_softplus=True, **options)


@pytest.mark.parametrize(("length", "states", "target"), [(196, 256, "scan short"), (2048, 16, "scan long")])
def test_scan(compare, device, quick, length, states, target):
    on_gpu = device.type == "cuda"
    batch, channels = ((64, 4096) if length == 196 else (8, 2048)) if on_gpu else (1 if quick else 2, 256)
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

    def peer(scan, **options):
        return Peer(partial(both_passes, scan), target, **options)

    if on_gpu:
        peers = {"mamba-ssm": peer(as_mamba(ops.selective_scan, backend="mamba"))}
    else:
        reference = None if quick else reference_of("mamba_ssm")
        peers = {
            "PyTorch loop": peer(loop_scan),
            "mambapy": peer(mambapy_scan) if importlib.util.find_spec("mambapy") else "not installed",
            "mamba-ssm's reference": peer(as_mamba(reference), once=True)
            if reference
            else "not installed, or quick form",
        }
    compare(
        f"Batch {batch}, {channels} channels, length {length}, {states} states",
        ours=partial(both_passes, as_mamba(ops.selective_scan)),
        error=error,
        tolerance=1e-4,
        peers=peers,
        # For each state update: 5 operations forward, and 17 backward with the replay. Exponentials are not counted.
        flops=22 * u.numel() * states,
        bytes_moved=8 * u.nbytes + 6 * B.nbytes,
    )
