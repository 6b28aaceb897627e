"""Argument checks that the ops share."""

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_tensors(required: dict[str, Tensor], optional: dict[str, Tensor | None]) -> None:
    """Each argument is a dense, real floating-point tensor on the device of the first."""
    given = required | {name: tensor for name, tensor in optional.items() if tensor is not None}
    first = next(iter(required))
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name}: expected float32, float16, bfloat16 or float64, got {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name}: expected a dense tensor, not a sparse or nested one")
        if tensor.device != given[first].device:
            raise ValueError(f"{name}: is on {tensor.device}, but {first} is on {given[first].device}")


def check_shape(name: str, tensor: Tensor | None, **axes: int | None) -> None:
    """`tensor`, if given, has these axes in this order. An axis given as None may have any size."""
    if tensor is None:
        return
    if tensor.ndim != len(axes) or any(
        size is not None and size != actual for size, actual in zip(axes.values(), tensor.shape, strict=True)
    ):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name}: expected shape ({wanted}), got {tuple(tensor.shape)}")


def check_integers(name: str, tensor: Tensor | None, device: torch.device, **axes: int) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected an int32 or int64 tensor, got {getattr(tensor, 'dtype', type(tensor))}")
    if tensor.device != device:
        raise ValueError(f"{name}: is on {tensor.device}, but x is on {device}")
    check_shape(name, tensor, **axes)


def check_writable(name: str, tensor: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name}: is updated in place, so it cannot be an expanded view; clone it")


def check_rows(name: str, tensor: Tensor) -> None:
    if tensor.ndim == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name}: expected shape (..., channels) with at least one channel, got {tuple(tensor.shape)}")


def check_states(A: Tensor) -> int:
    """The number of states, which is at least 1."""
    if A.shape[-1] == 0:
        raise ValueError(f"A: expected at least one state, got shape {tuple(A.shape)}")
    return A.shape[-1]
