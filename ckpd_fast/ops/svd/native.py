"""Eigenproblems on the native CPU library, whose source is in `csrc/cpu/spectrum`."""

from ctypes import Structure, c_int64, c_void_p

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


class Reduction:
    """A float64 lower triangle (n, n), reduced on one thread. Both calls raise RuntimeError if they do not converge."""

    def __init__(self, lower: Tensor) -> None:
        self._library, lower = libraries.library(lower.device), lower.contiguous()
        self._call = call = _Call(isa=self._library.isa, side=len(lower))
        self._library.call("ckpd_spectrum_plan", call)
        self.values, self._workspace = lower.new_empty(len(lower)), lower.new_zeros(call.workspace_doubles)
        call.matrix, call.values, call.workspace = lower.data_ptr(), self.values.data_ptr(), self._workspace.data_ptr()
        self._library.call("ckpd_spectrum_run", call)

    def vectors(self, places: slice) -> Tensor:
        """The eigenvectors of `values[places]`, in columns. `values` are ascending."""
        call, wanted = self._call, range(len(self.values))[places]
        vectors = self.values.new_zeros(len(wanted), call.stride)
        call.first, call.count, call.vectors = wanted.start, len(wanted), vectors.data_ptr()
        self._library.call("ckpd_spectrum_vectors", call)
        return vectors[:, : call.side].T
