"""Eigenvalues on the native CPU library, whose source is in `csrc/cpu/spectrum`."""

from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import libraries


class _Call(Structure):
    """Mirrors `ckpd_spectrum`."""

    _fields_ = [(name, c_int64) for name in ("isa", "side", "workspace_doubles")] + [
        (name, c_void_p) for name in ("matrix", "values", "workspace")
    ]


def eigenvalues(lower: Tensor) -> Tensor:
    """(batch, n) ascending, of (batch, n, n) float64 lower triangles, on one thread."""
    library, lower = libraries.library(lower.device), lower.contiguous()
    values, call = lower.new_empty(lower.shape[:2]), _Call(isa=library.isa, side=lower.shape[1])
    library.call("ckpd_spectrum_plan", call)
    for matrix, found in zip(lower, values, strict=True):
        workspace = torch.zeros(call.workspace_doubles, dtype=torch.float64, device=lower.device)
        call.matrix, call.values, call.workspace = matrix.data_ptr(), found.data_ptr(), workspace.data_ptr()
        library.call("ckpd_spectrum_run", call)
    return values.sort().values
