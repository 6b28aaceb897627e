"""Streaming second moments of a layer's rows: XᵀX, and YᵀX for wide layers."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ckpd_fast.ops._backends import REFERENCE, choose
from ckpd_fast.ops._operands import check_operand, check_rows, check_shape, relative_error

BACKENDS = ("blocked", REFERENCE)

_CHUNK_ELEMENTS = 1 << 21
_PANEL = 128


def accumulate_covariance(cov: Tensor, x: Tensor, *, scale: Tensor | None = None, backend: str = "auto") -> None:
    """cov += Σᵢ scaleᵢ² xᵢᵀ xᵢ in place, where xᵢ holds the rows of `x[i]`.

    `cov` is fp32 (d, d), `x` is (..., d) of any floating dtype, and `scale` is None or fp32 (x.shape[0],).
    Sums are fp32, also under autocast, and are not differentiated. The call never waits for the device:
    a non-finite `x` shows as a non-finite diagonal.
    """
    _check_input(x, scale)
    _check_sum("cov", cov, x, x.shape[-1], x.shape[-1])
    with torch.no_grad():
        _covariance(cov, x, scale, backend)


def accumulate_cross(
    cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, *, scale: Tensor | None = None, backend: str = "auto"
) -> None:
    """cross += Σᵢ scaleᵢ² yᵢᵀ xᵢ and sumsq += Σᵢ scaleᵢ² ‖xᵢ‖² in place.

    `cross` is fp32 (d_out, d_in), `sumsq` is fp32 (), `y` is (..., d_out) and `x` is (..., d_in).
    A non-finite `x` shows in `sumsq`. Otherwise as `accumulate_covariance`.
    """
    _check_input(x, scale)
    check_operand("y", y, x.device)
    check_rows("y", y)
    check_shape("y", y, *x.shape[:-1], y.shape[-1])
    _check_sum("cross", cross, x, y.shape[-1], x.shape[-1])
    _check_sum("sumsq", sumsq, x)
    with torch.no_grad():
        _cross(cross, sumsq, y, x, scale, backend)


def _check_input(x: Tensor, scale: Tensor | None) -> None:
    check_operand("x", x)
    check_rows("x", x)
    if scale is not None:
        if x.ndim == 1:
            raise ValueError("scale: needs an x of shape (images, ..., channels)")
        _check_fp32("scale", scale, x, x.shape[0])


def _check_fp32(name: str, value: Tensor, x: Tensor, *shape: int) -> None:
    check_operand(name, value, x.device)
    if value.dtype != torch.float32:
        raise TypeError(f"{name}: expected float32, got {value.dtype}")
    check_shape(name, value, *shape)


def _check_sum(name: str, value: Tensor, x: Tensor, *shape: int) -> None:
    _check_fp32(name, value, x, *shape)
    if any(stride == 0 and size > 1 for stride, size in zip(value.stride(), shape, strict=True)):
        raise ValueError(f"{name}: is an expanded view, which cannot be written in place")


def reference(y: Tensor, x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(Σᵢ scaleᵢ² yᵢᵀ xᵢ, Σᵢ scaleᵢ² ‖xᵢ‖²), computed in `dtype`."""
    y, x = y.to(dtype), x.to(dtype)
    if scale is not None:
        scale = scale.view(-1, *[1] * (x.ndim - 1))
        y, x = y * scale, x * scale
    return y.reshape(-1, y.shape[-1]).T @ x.reshape(-1, x.shape[-1]), x.square().sum()


def _fp32_chunks(x: Tensor, scale: Tensor | None, rows: int) -> Iterator[Tensor]:
    """The scaled fp32 rows of `x`, `rows` at a time, so that no converted copy of the whole is made."""
    flat = x.reshape(-1, x.shape[-1])
    if scale is None:
        return (chunk.float() for chunk in flat.split(rows))
    scales = scale.repeat_interleave(len(flat) // len(x))[:, None]
    return ((chunk * s).float() for chunk, s in zip(flat.split(rows), scales.split(rows), strict=True))


def _blocked_covariance(cov: Tensor, x: Tensor, scale: Tensor | None) -> None:
    d = len(cov)
    edges = list(pairwise([*range(0, d, _PANEL), d]))
    panels = [cov.new_zeros(stop - start, stop) for start, stop in edges]
    for chunk in _fp32_chunks(x, scale, max(256, _CHUNK_ELEMENTS // d)):
        for panel, (start, stop) in zip(panels, edges, strict=True):
            panel.addmm_(chunk[:, start:stop].T, chunk[:, :stop])
    for panel, (start, stop) in zip(panels, edges, strict=True):
        cov[start:stop, :stop] += panel
        cov[:start, start:stop] += panel[:, :start].T


def _blocked_cross(cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    rows = max(256, _CHUNK_ELEMENTS // x.shape[-1])
    for y_chunk, x_chunk in zip(_fp32_chunks(y, scale, rows), _fp32_chunks(x, scale, rows), strict=True):
        cross.addmm_(y_chunk.T, x_chunk)
        sumsq += torch.linalg.vector_norm(x_chunk, dim=1).square().sum()


@torch.library.custom_op("ckpd_fast::accumulate_covariance", mutates_args=("cov",))
def _covariance(cov: Tensor, x: Tensor, scale: Tensor | None, backend: str) -> None:
    backend = choose("accumulate_covariance", backend, x.device, {"blocked": lambda: None})
    if x.numel() == 0:
        return
    with torch.autocast(x.device.type, enabled=False):
        if backend == "blocked":
            _blocked_covariance(cov, x, scale)
        else:
            cov += reference(x, x, scale, torch.float32)[0]


@torch.library.custom_op("ckpd_fast::accumulate_cross", mutates_args=("cross", "sumsq"))
def _cross(cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, scale: Tensor | None, backend: str) -> None:
    backend = choose("accumulate_cross", backend, x.device, {"blocked": lambda: None})
    if x.numel() == 0:
        return
    with torch.autocast(x.device.type, enabled=False):
        if backend == "blocked":
            _blocked_cross(cross, sumsq, y, x, scale)
        else:
            product, squares = reference(y, x, scale, torch.float32)
            cross += product
            sumsq += squares


def probe(device: torch.device, backend: str) -> float:
    """The largest relative error of both ops against float64, on a small fixed input."""
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(3, 50, d, generator=generator).to(device) for d in (144, 48))
    scale = (torch.rand(3, generator=generator) + 0.5).to(device)
    cov, cross, sumsq = (torch.ones(shape, device=device) for shape in ((144, 144), (48, 144), ()))
    accumulate_covariance(cov, x, scale=scale, backend=backend)
    accumulate_cross(cross, sumsq, y, x, scale=scale, backend=backend)
    exact = reference(x, x, scale, torch.float64)[0], *reference(y, x, scale, torch.float64)
    return max(relative_error(ours, 1 + e) for ours, e in zip((cov, cross, sumsq), exact, strict=True))
