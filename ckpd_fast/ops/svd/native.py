"""Eigenproblems and float64 products on the native CPU library, whose source is in `csrc/cpu/spectrum`."""

from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import libraries


class _Call(Structure):
    """Mirrors `ckpd_spectrum`."""

    _fields_ = (
        *((name, c_int64) for name in ("isa", "side", "workspace_doubles")),
        *((name, c_void_p) for name in ("matrix", "values", "workspace")),
        *((name, c_int64) for name in ("first", "count", "stride")),
        ("vectors", c_void_p),
    )


class _Operand(Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("single", "line", "step")))


class _Matmul(Structure):
    """Mirrors `ckpd_matmul`."""

    _fields_ = (
        *((name, c_int64) for name in ("isa", "threads", "rows", "inner", "columns", "lower_only", "upper_left")),
        ("workspace_doubles", c_int64),
        *((name, _Operand) for name in ("left", "right")),
        *((name, c_void_p) for name in ("out", "workspace")),
    )


def add_product(out: Tensor, left: Tensor, right: Tensor, lower_only: bool, upper_left: bool) -> None:
    """out += left @ right, for a dense float64 `out` and float32 or float64 operands of any strides."""
    library = libraries.library(out.device)
    call = _Matmul(library.isa, torch.get_num_threads(), *left.shape, right.shape[1], lower_only, upper_left)
    call.left, call.right = (_Operand(x.data_ptr(), x.dtype == torch.float32, *x.stride()) for x in (left, right.T))
    library.call("ckpd_matmul_plan", call)
    workspace = out.new_empty(call.workspace_doubles)
    call.out, call.workspace = out.data_ptr(), workspace.data_ptr()
    library.call("ckpd_matmul_run", call)


class Reduction:
    """A float64 lower triangle (n, n), reduced on one thread. What does not converge raises RuntimeError."""

    def __init__(self, lower: Tensor) -> None:
        self._library, lower = libraries.library(lower.device), lower.contiguous()
        self._call = call = _Call(isa=self._library.isa, side=len(lower))
        self._library.call("ckpd_spectrum_plan", call)
        self.values, self._workspace = lower.new_empty(len(lower)), lower.new_zeros(call.workspace_doubles)
        call.matrix, call.values, call.workspace = lower.data_ptr(), self.values.data_ptr(), self._workspace.data_ptr()
        self._library.call("ckpd_spectrum_run", call)
        self._scale = float(lower.diagonal().max())  # the largest entry, if the matrix is a Gram matrix

    def vectors(self, places: slice) -> Tensor:
        """The eigenvectors of `values[places]`, in columns. `values` are ascending."""
        wanted = range(len(self.values))[places]
        return self._on_vectors(
            "ckpd_spectrum_vectors", self.values.new_zeros(len(wanted), self._call.stride), wanted.start
        )

    def solve(self, columns: Tensor) -> Tensor:
        """(G − λᵢ)⁻¹ times column i, for a Gram matrix G and its smallest λᵢ. Each must be clear of their vectors."""
        vectors = self.values.new_zeros(columns.shape[1], self._call.stride)
        torch.div(columns.T, self._scale, out=vectors[:, : self._call.side])
        return self._on_vectors("ckpd_spectrum_solve", vectors, 0)

    def _on_vectors(self, function: str, vectors: Tensor, first: int) -> Tensor:
        call = self._call
        call.first, call.count, call.vectors = first, len(vectors), vectors.data_ptr()
        self._library.call(function, call)
        return vectors[:, : call.side].T
