"""Tile loads and products that the kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def span(block: tensor, SIZE: tl.constexpr) -> tensor:
    """The indices of a block, in 64 bits so that offsets may pass 2³¹."""
    return (block * SIZE + tl.arange(0, SIZE)).to(tl.int64)


@triton.jit
def load(
    matrix: tensor, stride_0: tensor, stride_1: tensor, rows: tensor, columns: tensor, n_rows: tensor,
    n_columns: tensor,
) -> tensor:  # fmt: skip
    """A tile of a strided matrix, zero outside it."""
    inside = (rows[:, None] < n_rows) & (columns[None, :] < n_columns)
    return tl.load(matrix + rows[:, None] * stride_0 + columns[None, :] * stride_1, inside, other=0.0)


@triton.jit
def dot(left: tensor, right: tensor, total: tensor) -> tensor:
    """total + left @ right on tensor cores, without rounding either operand to a narrower type."""
    if left.dtype == right.dtype and left.dtype != tl.float32:
        total = tl.dot(left, right, total)
    else:
        # Triton's default, one TF32 product, keeps 10 bits of each operand; three keep 21.
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="tf32x3")
    return total


@cache
def processors(device: torch.device) -> int:
    """The device's count of multiprocessors. The interpreter plans its launches as for an A100."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 108
