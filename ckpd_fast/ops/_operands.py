"""Argument checks and error measure shared by the matmul-like ops."""

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)


def check_operand(name: str, value: object, device: torch.device | None = None) -> None:
    """Require a dense floating-point tensor, on `device` if one is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name}: expected float16, bfloat16, float32 or float64, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, not a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name}: is on {value.device}, but x is on {device}")


def check_shape(name: str, value: Tensor, *shape: int) -> None:
    if value.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {tuple(value.shape)}")


def check_rows(name: str, value: Tensor) -> None:
    """Require the shape (..., channels)."""
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name}: expected shape (..., channels) with at least one channel, got {tuple(value.shape)}")


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """max |actual − exact| / max |exact|; infinite if `actual` is not finite."""
    error = (actual.detach().cpu().double() - exact.detach().cpu()).abs().max() / exact.detach().abs().max().cpu()
    return error.nan_to_num(torch.inf, torch.inf).item()
