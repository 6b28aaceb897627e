"""XᵀX and YᵀX in plain PyTorch."""

import torch
from torch import Tensor


def sums(y: Tensor, x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(Σᵢ scaleᵢ² yᵢᵀ xᵢ, Σᵢ scaleᵢ² ‖xᵢ‖²), computed in `dtype`. Each scale covers an equal run of rows."""
    y, x = (rows.to(dtype).reshape(-1, rows.shape[-1]) for rows in (y, x))
    if scale is not None:
        scale = scale.repeat_interleave(len(x) // len(scale))[:, None]
        y, x = y * scale, x * scale
    return y.T @ x, x.square().sum()


def accumulate(out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    """As `kernels.covariance.accumulate`."""
    product, squares = sums(y, x, scale, torch.float32)
    out += product
    if sumsq is not None:
        sumsq += squares
