"""Runs XᵀX and YᵀX on the native CPU library."""

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import abi, libraries


def refusal(*tensors: Tensor) -> str | None:
    return libraries.refusal(*tensors) if tensors[0].is_cpu else "it is the CPU's kernel"


def accumulate(out: Tensor, sumsq: Tensor | None, y: Tensor, x: Tensor, scale: Tensor | None) -> None:
    """As `kernels.covariance.accumulate`."""
    library = libraries.library(x.device)
    dtype = torch.bfloat16 if x.dtype == y.dtype == torch.bfloat16 else torch.float32
    x = x.to(dtype)
    y = x if sumsq is None else y.to(dtype)
    call = abi.Product(library.place(), rows=len(x), dtype=abi.DTYPES.index(dtype), x=_matrix(x), out=_matrix(out))
    if sumsq is not None:
        call.y = _matrix(y)
    if scale is not None:
        scale = scale.contiguous()
        call.scale, call.rows_per_scale = scale.data_ptr(), len(x) // len(scale)
    library.call("ckpd_product_plan", call)
    buffers = {"workspace": out.new_empty(call.workspace_floats), "squares": out.new_zeros(call.square_parts)}
    library.attach(call, {}, buffers)
    library.call("ckpd_product_run", call)
    if sumsq is not None:
        sumsq += buffers["squares"].sum()


def _matrix(tensor: Tensor) -> abi.Matrix:
    return abi.Matrix(tensor.data_ptr(), tensor.shape[1], *tensor.stride())
