"""XᵀX and YᵀX on BLAS calls, in chunks of rows, so that no converted copy of a whole input is made."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ckpd_fast.ops import _mkl

_CHUNK_ELEMENTS = 1 << 21
_PANEL = 192


def add_covariance(cov: Tensor, x: Tensor, scale: Tensor | None, *, mkl: bool) -> None:
    """cov += Σ scale² xᵀx for x (rows, d), from one triangle: by MKL's rank-k update, or else by panels."""
    if mkl and _on_amx(cov, x, x, scale):
        return _mkl.add_bf16_product(cov, x, x)
    d = len(cov)
    upper = cov.new_empty(d, d)
    panels = [slice(start, start + _PANEL) for start in range(0, d, _PANEL)]
    for index, chunk in enumerate(_fp32_chunks(x, scale, d)):
        if mkl:
            _mkl.add_triangle(upper, chunk, overwrite=index == 0)
            continue
        for panel in panels:
            upper[panel, panel.start :].addmm_(chunk[:, panel].T, chunk[:, panel.start :], beta=min(index, 1))
    # Panel by panel, the transposed reads stay in cache.
    for panel in panels:
        corner, rest = upper[panel, panel], upper[panel, panel.stop :]
        cov[panel, panel].add_(corner.triu()).add_(corner.triu(1).T)
        cov[panel, panel.stop :].add_(rest)
        cov[panel.stop :, panel].add_(rest.T)
    return None


def add_cross(cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, scale: Tensor | None, *, mkl: bool) -> None:
    """cross += Σ scale² yᵀx and sumsq += Σ scale² x², for y (rows, d_out) and x (rows, d_in)."""
    width = max(cross.shape)
    on_amx = mkl and _on_amx(cross, y, x, scale)
    if on_amx:
        _mkl.add_bf16_product(cross, y, x)
    y_chunks = _fp32_chunks(y, scale, width)
    for chunk in _fp32_chunks(x, scale, width):
        sumsq += torch.linalg.vector_norm(chunk, dim=1).square().sum()
        if not on_amx:
            cross.addmm_(next(y_chunks).T, chunk)


def _on_amx(out: Tensor, y: Tensor, x: Tensor, scale: Tensor | None) -> bool:
    return x.dtype == y.dtype == torch.bfloat16 and scale is None and out.is_contiguous() and _mkl.has_amx()


def _fp32_chunks(x: Tensor, scale: Tensor | None, width: int) -> Iterator[Tensor]:
    rows = max(1024, _CHUNK_ELEMENTS // width)
    if scale is None:
        return (chunk.float() for chunk in x.split(rows))
    factors = scale[:, None].expand(-1, len(x) // len(scale)).reshape(-1, 1)
    return ((chunk * factor).float() for chunk, factor in zip(x.split(rows), factors.split(rows), strict=True))
