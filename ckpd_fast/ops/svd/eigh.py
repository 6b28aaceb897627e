"""A batch of symmetric eigenproblems in one solver call, on every supported torch.

On CUDA, `torch.linalg.eigh` loops over a batch before torch 2.12. The cuSOLVER that those releases load already has
the batched routine, so it is called directly there.
"""

import ctypes
import os
import threading
import warnings
from ctypes import byref, c_int64, c_size_t, c_void_p
from functools import cache

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.svd import native

_NATIVE_SIDE = 1536

# From cuSOLVER's headers. It reads by columns, so its upper triangle is our lower one.
_FLOAT64, _UPPER = 1, 1


class SolverError(RuntimeError):
    pass


class SolverWarning(RuntimeWarning):
    """cuSOLVER failed, and a slower route gave the result."""


class BatchedSolver:
    """`cusolverDnXsyevBatched`, on the device that is current when it is made."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._handle, self._params = library, c_void_p(), c_void_p()
        self._lock = threading.Lock()  # a handle has one stream at a time
        self._call("Create", byref(self._handle))
        self._call("CreateParams", byref(self._params))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cusolverDn{name}")(*arguments):
            raise SolverError(f"cusolverDn{name} failed with status {status}")

    def __call__(self, lower: Tensor, vectors: bool, stream: int) -> tuple[Tensor, Tensor]:
        batch, side, _ = lower.shape
        if lower.dtype != torch.float64 or lower.numel() >= 2**31:
            raise RuntimeError("the batched solver takes float64, and fewer than 2³¹ elements")
        matrices, values = lower.clone(memory_format=torch.contiguous_format), lower.new_empty(batch, side)
        failures = lower.new_zeros(batch, dtype=torch.int32)
        problem = (self._handle, self._params, int(vectors), _UPPER, c_int64(side))
        data = (_FLOAT64, _address(matrices), c_int64(side), _FLOAT64, _address(values), _FLOAT64)
        on_device, on_host = c_size_t(), c_size_t()
        with self._lock:
            self._call("SetStream", self._handle, c_void_p(stream))
            self._call("XsyevBatched_bufferSize", *problem, *data, byref(on_device), byref(on_host), c_int64(batch))
            workspace = lower.new_empty(on_device.value, dtype=torch.uint8)
            host_workspace = ctypes.create_string_buffer(on_host.value)
            buffers = (_address(workspace), on_device, host_workspace, on_host, _address(failures))
            self._call("XsyevBatched", *problem, *data, *buffers, c_int64(batch))
            # This waits for the stream, which keeps both workspaces alive for long enough.
            if any(codes := failures.tolist()):
                raise SolverError(f"cusolverDnXsyevBatched did not converge; its info for each matrix is {codes}")
        return values, matrices.mT


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@cache
def batched_solver(device: torch.device) -> BatchedSolver | None:
    """From the cuSOLVER that torch itself has loaded; None if that one is older than the routine (CUDA 12.6.2)."""
    torch.linalg.eigvalsh(torch.eye(2, device=device))
    name = f"libcusolver.so.{int(str(torch.version.cuda).split('.')[0]) - 1}"
    try:
        library = ctypes.CDLL(name, os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None
    return BatchedSolver(library) if hasattr(library, "cusolverDnXsyevBatched") else None


def needs_solver() -> bool:
    return bool(torch.version.cuda) and torch.__version__ < "2.12"


def _native_is_faster(lower: Tensor) -> bool:
    """It has one thread, and rewrites the matrix in each pass. LAPACK catches up once that outgrows the cache."""
    small = lower.is_cpu and lower.shape[1] <= _NATIVE_SIDE and torch.get_num_threads() <= 2
    return small and not libraries.refusal(lower.new_empty(0, dtype=torch.float32))


def eigh(lower: Tensor, vectors: bool) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues of (batch, n, n) lower triangles, and eigenvectors in columns if they are asked for."""
    if lower.is_cuda and len(lower) > 1 and lower.numel() < 2**31 and needs_solver():
        with torch.cuda.device(lower.device):
            try:
                if solver := batched_solver(lower.device):
                    return solver(lower, vectors, torch.cuda.current_stream().cuda_stream)
            except SolverError as error:
                warnings.warn(f"{error}; PyTorch takes the matrices one at a time", SolverWarning, stacklevel=1)
    if not vectors and _native_is_faster(lower):
        return native.eigenvalues(lower), lower
    # Transposed, it is already in LAPACK's order.
    return torch.linalg.eigh(lower.mT, "U") if vectors else (torch.linalg.eigvalsh(lower.mT, "U"), lower)
