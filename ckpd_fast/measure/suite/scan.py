"""The selective scan, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ckpd_fast import ops
from ckpd_fast.measure.suite.peers import compiled_scan, jax_scan, loop_scan, mambapy_scan
from ckpd_fast.measure.suite.race import Bench, Case, Peer
from ckpd_fast.ops.probe import relative_error


def cases(bench: Bench) -> Iterator[Case]:
    # A CPU takes a slice of the GPU's work, since the peers keep every state.
    on_cpu = (1, 32) if bench.quick else (2, 256)
    yield partial(_race, bench, *((64, 4096) if bench.on_gpu else on_cpu), 196, 256, "scan short")
    yield partial(_race, bench, *((8, 2048) if bench.on_gpu else on_cpu), 2048, 16, "scan long")
    if bench.on_gpu:  # whether one sequence fills it
        yield partial(_race, bench, 1, 1536, 2048, 16, None)


def _as_mamba(backend: str) -> Callable[..., Tensor]:
    scan = partial(ops.selective_scan, delta_softplus=True, backend=backend)
    return lambda u, delta, A, B, C, D, bias: scan(u, delta, A, B, C, D, delta_bias=bias)


def _both_passes(scan: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    y = scan(*inputs)
    return y, *torch.autograd.grad(y, inputs, grad)


def _race(bench: Bench, batch: int, channels: int, length: int, states: int, target: str | None) -> None:
    u, delta, grad = torch.randn(3, batch, channels, length, device=bench.device)
    B, C = torch.randn(2, batch, states, length, device=bench.device)
    A = -torch.arange(1.0, states + 1, device=bench.device).repeat(channels, 1)
    inputs = [
        x.clone().requires_grad_() for x in (u, delta, A, B, C, A.new_ones(channels), A.new_full((channels,), -4))
    ]

    def error(found: Sequence[Tensor]) -> float:
        first = [(x[:1] if x.ndim == 3 else x).detach().double().requires_grad_() for x in inputs]
        exact = _both_passes(loop_scan, first, grad[:1].double())
        # The gradients of A, D and the bias sum over the batch, and the self-checks cover them.
        return max(relative_error(x[:1], y) for x, y in zip(found, exact, strict=True) if x.ndim == 3)

    def peer(scan: Callable[..., Any], **options: Any) -> Peer:
        return Peer(partial(_both_passes, partial(scan, **options), inputs, grad), target)

    peers: dict[str, Peer | str]
    if bench.on_gpu and find_spec("selective_scan_cuda"):
        peers = {"mamba-ssm": peer(_as_mamba("mamba"))}
    else:
        peers = {
            "PyTorch loop": peer(loop_scan),
            "mambapy": peer(mambapy_scan) if find_spec("mambapy") else "not installed",
            "JAX": Peer(jax_scan(inputs, grad), target) if find_spec("jax") else "not installed",
            "mamba-ssm": "not installed" if bench.on_gpu else "it needs a GPU",
        }
        for steps in (4,) if bench.on_gpu else (4, 14 if length == 196 else 16):
            name = f"PyTorch loop under torch.compile, {steps} steps fused"
            peers[name] = bench.compiled(partial(peer, compiled_scan, steps=steps))
    bench.compare(
        f"Batch {batch}, {channels} channels, length {length}, {states} states",
        ours=partial(_both_passes, _as_mamba("auto"), inputs, grad),
        error=error,
        tolerance=1e-4,
        peers=peers,
        # For each state update, exponentials aside: 5 operations forward, and 17 backward with the recomputation.
        flops=22 * u.numel() * states,
        bytes_moved=8 * u.nbytes + 6 * B.nbytes,
    )
