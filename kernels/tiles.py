"""Tile loads and products that the kernels share, and their launcher."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor


@triton.jit
def span(block: tensor, SIZE: tl.constexpr) -> tensor:
    """The indices of a block, in 64 bits so that offsets may pass 2³¹."""
    return (block * SIZE + tl.arange(0, SIZE)).to(tl.int64)


@triton.jit
def load(
    matrix: tensor, stride_row: tensor, stride_column: tensor, rows: tensor, columns: tensor, n_rows: tensor,
    n_columns: tensor,
) -> tensor:  # fmt: skip
    """A tile of a strided matrix, zero outside it."""
    inside = (rows[:, None] < n_rows) & (columns[None, :] < n_columns)
    return tl.load(matrix + rows[:, None] * stride_row + columns[None, :] * stride_column, inside, other=0.0)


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


def architecture(device: torch.device) -> int:
    """90 for Hopper. The interpreter has every instruction of that."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def strides(names: str, *of_each: tuple[int, ...]) -> dict[str, int]:
    """The strides of the named matrices, as a kernel's keyword arguments."""
    return {
        f"stride_{name}_{axis}": stride
        for name, pair in zip(names.split(), of_each, strict=True)
        for axis, stride in zip(("row", "column"), pair, strict=True)
    }


class Launch:
    """A kernel on one device, with its grid and all its arguments fixed but the tensors.

    Triton inspects every argument of every launch to find the compiled code, which takes the host longer than these
    kernels take the GPU. Only the tensors change here, so only their dtypes and alignment are inspected.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], **fixed: Any) -> None:
        self._kernel, self._grid, self._fixed = kernel, (*grid, 1, 1)[:3], fixed
        self._in_order = {name: fixed.get(name) for name in kernel.arg_names}
        self._compiled: dict[object, Any] = {}

    def __call__(self, **tensors: Any) -> None:
        """Each is a tensor, None, or a descriptor of a tensor, which is always aligned."""
        key = tuple(
            (x.dtype, x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else x and x.base.dtype for x in tensors.values()
        )
        if run := self._compiled.get(key):
            run(*(self._in_order | tensors).values())
        # The interpreter compiles nothing, and returns None.
        elif compiled := self._kernel[self._grid](**tensors, **self._fixed):
            self._compiled[key] = compiled[self._grid]
