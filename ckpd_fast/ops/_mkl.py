"""Two routines of the MKL inside PyTorch's x86 Linux wheels, for which PyTorch has no op."""

import ctypes
import platform
from ctypes import byref, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor


@cache
def _library() -> ctypes.CDLL | None:
    if platform.machine() != "x86_64":
        return None
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        library.mkl_blas_ssyrk.restype = library.gemm_bf16bf16f32_.restype = None
    except (OSError, AttributeError):
        return None
    return library


def refusal(x: Tensor) -> str | None:
    if x.device.type != "cpu":
        return "needs a CPU tensor"
    return None if _library() else "this build of PyTorch does not export MKL"


@cache
def has_amx() -> bool:
    """With Intel's tile unit a whole bf16 product is cheaper than half of an fp32 one."""
    return torch.cpu._is_amx_tile_supported()


def add_triangle(out: Tensor, x: Tensor, *, overwrite: bool) -> None:
    """The upper triangle of fp32 `out` (d, d) gets xᵀx, for fp32 `x` (rows, d). The rest is not touched."""
    rows, d = x.shape
    x = x.contiguous()
    _require(out, torch.float32, d, d)
    _require(x, torch.float32, rows, d)
    # BLAS is column-major: it sees xᵀ, and its lower triangle is our upper one.
    _call("mkl_blas_ssyrk", b"L", b"N", d, rows, 1.0, x, d, 0.0 if overwrite else 1.0, out, d)


def add_bf16_product(out: Tensor, y: Tensor, x: Tensor) -> None:
    """out += yᵀx with fp32 sums, for bf16 `y` (rows, d_out) and `x` (rows, d_in)."""
    (rows, d_out), d_in = y.shape, x.shape[1]
    y, x = y.contiguous(), x.contiguous()
    _require(out, torch.float32, d_out, d_in)
    _require(y, torch.bfloat16, rows, d_out)
    _require(x, torch.bfloat16, rows, d_in)
    _call("gemm_bf16bf16f32_", b"N", b"T", d_in, d_out, rows, 1.0, x, d_in, y, d_out, 1.0, out, d_in)


def _require(tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(f"MKL needs a contiguous {dtype} CPU tensor of shape {shape}")
    if not 0 < min(shape) <= max(shape) < 2**31:
        raise ValueError(f"MKL needs sizes from 1 to 2³¹ − 1, got {shape}")


def _call(name: str, *arguments: bytes | int | float | Tensor) -> None:
    """Fortran takes everything by reference, so a little-endian 64-bit size suits either of MKL's integer widths."""

    def convert(value: bytes | int | float | Tensor) -> object:
        if isinstance(value, Tensor):
            return c_void_p(value.data_ptr())
        if isinstance(value, bytes):
            return value
        return byref(c_int64(value) if isinstance(value, int) else c_float(value))

    getattr(_library(), name)(*map(convert, arguments))
