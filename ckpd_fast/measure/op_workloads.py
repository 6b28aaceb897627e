"""For each op: the names of its sizes, random inputs of such sizes, and what a user would call in its place."""

from collections.abc import Callable, Mapping
from ctypes import CDLL, byref, c_float, c_void_p
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, randn

from ckpd_fast import ops
from ckpd_fast.registry import Registry


@dataclass(frozen=True)
class Workload:
    sizes: Mapping[str, int]
    """With their defaults."""
    inputs: Callable[..., list[Tensor]]
    """From the dtype and the sizes."""
    call: Callable[..., Any]
    """From the inputs and `backend=`, the result."""
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Beside the op's own reference."""
    differentiable: slice = field(default_factory=lambda: slice(0))
    """The inputs that get gradients."""
    rounding: float = 0.0
    """The error that the op is allowed by design, where that is more than its dtype's."""


def _covariance(cov: Tensor, x: Tensor, backend: str) -> Tensor:
    if cov.dtype == torch.float64:  # the op's sums are float32, so the exact result is taken apart
        return cov + x.T @ x
    ops.accumulate_covariance(cov, x, backend=backend)
    return cov


def _addmm(cov: Tensor, x: Tensor) -> Tensor:
    """The fastest stock call that keeps fp32 sums."""
    if x.is_cuda and x.dtype != torch.float32:
        return cov.add_(torch.mm(x.T, x, out_dtype=torch.float32))
    x = x.float()
    return cov.addmm_(x.T, x)


def _syrk(cov: Tensor, x: Tensor) -> Tensor:
    """BLAS's product of one triangle, which exists for float32 only. PyTorch has no call for it."""
    rows = x.float().contiguous()
    if x.is_cuda:
        # By columns, `rows` is xᵀ. cuBLAS leaves the other triangle as it was.
        (count, width), one, lower, plain = x.shape, byref(c_float(1)), 0, 0
        operands = one, c_void_p(rows.data_ptr()), width, one, c_void_p(cov.data_ptr()), width
        handle = c_void_p(torch.cuda.current_blas_handle())
        if status := _cublas().cublasSsyrk_v2(handle, lower, plain, width, count, *operands):
            raise RuntimeError(f"cublasSsyrk failed with status {status}")
    else:
        # NumPy sees that both operands are one array.
        array, sums = rows.numpy(), cov.numpy()
        sums += array.T @ array
    return cov


@cache
def _cublas() -> CDLL:
    """Importing torch has loaded it, so the bare name is found."""
    return CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


def _scan(dtype: torch.dtype, batch: int, channels: int, length: int, states: int) -> list[Tensor]:
    u, delta, B, C = (randn(batch, width, length).to(dtype) for width in (channels, channels, states, states))
    return [u, delta - 2, -randn(channels, states).exp(), B, C, randn(channels)]


def _grid(dtype: torch.dtype, batch: int, height: int, width: int, channels: int, states: int) -> list[Tensor]:
    tails = (channels,), (4, channels), (4, states), (4, states)
    u, delta, B, C = (randn(batch, height, width, *tail).to(dtype) for tail in tails)
    return [u, delta - 2, -randn(4, channels, states).exp(), B, C, randn(4, channels), randn(4, channels)]


def _scan_step(dtype: torch.dtype, batch: int, channels: int, states: int) -> list[Tensor]:
    return [
        randn(batch, channels, states),
        *(x.squeeze(2) if x.ndim == 3 else x for x in _scan(dtype, batch, channels, 1, states)),
    ]


def _inner(dtype: torch.dtype, batch: int, channels: int, length: int, states: int) -> list[Tensor]:
    rank = -(-channels // 32)
    shapes = (
        (channels, 1, 4),
        (channels,),
        (rank + 2 * states, channels),
        (channels, rank),
        (-(-channels // 2), channels),
    )
    weights = ((randn(shape) / shape[-1] ** 0.5).to(dtype) for shape in shapes)
    return [randn(batch, 2 * channels, length).to(dtype), *weights, -randn(channels, states).exp()]


def _inner_call(*inputs: Tensor, backend: str) -> Tensor:
    xz, taps, bias, to_states, to_steps, out, A = inputs
    return ops.mamba_inner_fn(xz, taps, bias, to_states, to_steps, out, None, A, backend=backend)


def _int8(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """The exact result is that of the unrounded layer."""
    return ops.int8_linear(x, weight, backend="float" if x.dtype == torch.float64 else backend)


def _least(matrices: Tensor, rank: Tensor, backend: str) -> Tensor:
    """Singular values, since a vector's sign is free. `rank` is given by its length."""
    return torch.stack([s for _, s, _ in ops.batched_svd(matrices, len(rank), backend=backend)])


_ALL = slice(None)
_SEQUENCE = {"batch": 2, "channels": 256, "length": 512, "states": 16}
WORKLOADS = Registry(
    "op",
    {
        "accumulate_covariance": Workload(
            {"rows": 11820, "width": 768},
            lambda dtype, rows, width: [torch.zeros(width, width), randn(rows, width).to(dtype)],
            _covariance,
            {"addmm": _addmm, "syrk": _syrk},
        ),
        "adapter_linear": Workload(
            {"tokens": 1820, "d_in": 768, "d_out": 3072, "rank": 128},
            lambda dtype, n, d_in, d_out, r: [
                randn(n, d_in).to(dtype),
                randn(d_out, r),
                randn(r, d_in),
                randn(d_out, d_in),
            ],
            lambda x, b, a, frozen, backend: ops.adapter_linear(x, frozen, b, a, backend=backend),
            differentiable=slice(3),
        ),
        "int8_linear": Workload(
            {"tokens": 1040, "d_in": 384, "d_out": 1536},
            lambda dtype, tokens, d_in, d_out: [randn(tokens, d_in).to(dtype), randn(d_out, d_in)],
            _int8,
            {"linear in float32": lambda x, weight: torch.nn.functional.linear(x.float(), weight).to(x.dtype)},
            differentiable=slice(1),
            rounding=3e-2,
        ),
        "attention": Workload(
            {"batch": 8, "heads": 6, "tokens": 257},
            lambda dtype, *shape: [randn(*shape, 64).to(dtype) for _ in "qkv"],
            ops.attention,
            differentiable=_ALL,
        ),
        "batched_svd": Workload(
            {"matrices": 4, "rows": 3072, "columns": 768, "rank": 128},
            lambda dtype, count, rows, columns, rank: [randn(count, rows, columns).to(dtype), torch.zeros(rank)],
            _least,
            {"loop of fp32 SVDs": lambda matrices, _: [torch.linalg.svd(m.float(), False) for m in matrices]},
        ),
        "selective_scan": Workload(_SEQUENCE, _scan, partial(ops.selective_scan, delta_softplus=True), {}, _ALL),
        "selective_scan_2d": Workload(
            {"batch": 2, "height": 14, "width": 14, "channels": 256, "states": 16},
            _grid,
            ops.selective_scan_2d,
            {},
            _ALL,
        ),
        "selective_state_update": Workload(
            {"batch": 1, "channels": 1536, "states": 16},
            _scan_step,
            partial(ops.selective_state_update, dt_softplus=True),
        ),
        "causal_conv1d": Workload(
            {"batch": 2, "channels": 1536, "length": 512, "width": 4},
            lambda dtype, batch, channels, length, width: [
                randn(batch, channels, length).to(dtype),
                randn(channels, width),
            ],
            partial(ops.causal_conv1d, activation="silu"),
            differentiable=_ALL,
        ),
        "causal_conv1d_update": Workload(
            {"batch": 1, "channels": 1536, "width": 4},
            lambda dtype, b, c, width: [randn(b, c).to(dtype), randn(b, c, width).to(dtype), randn(c, width)],
            partial(ops.causal_conv1d_update, activation="silu"),
        ),
        "mamba_inner_fn": Workload(_SEQUENCE, _inner, _inner_call, {}, _ALL),
    },
)
