"""Tile loads and products that the kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices of a block, in 64 bits so that offsets may pass 2³¹."""
    return (block * SIZE + tl.arange(0, SIZE)).to(tl.int64)


@triton.jit
def load(matrix, stride_0, stride_1, rows, columns, n_rows, n_columns):
    """A tile of a strided matrix, zero outside it."""
    inside = (rows[:, None] < n_rows) & (columns[None, :] < n_columns)
    return tl.load(matrix + rows[:, None] * stride_0 + columns[None, :] * stride_1, inside, other=0.0)


@triton.jit
def dot(left, right, total):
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
