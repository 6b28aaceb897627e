"""Whether the Triton kernels can take a call. Triton itself is imported only when they might."""

import os
import warnings
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from ckpd_fast.ops.backends import Backend

T = TypeVar("T")

TRITON = "triton"


def backend(code: T) -> Backend[T]:
    """On a CPU it runs only on request: Triton's interpreter is for checking values."""
    return Backend(code, _refusal, auto_on=("cuda",))


def _refusal(*tensors: Tensor) -> str | None:
    dtypes = {tensor.dtype for tensor in tensors}
    device = tensors[0].device
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return "it needs CUDA tensors"
    if torch.float64 in dtypes:
        return "it has no float64 kernels"
    if interpreted and torch.bfloat16 in dtypes:
        return "Triton's interpreter gets bfloat16 wrong"
    return _unusable(None if interpreted else device)


@cache
def _unusable(gpu: torch.device | None) -> str | None:
    if gpu is not None and (torch.version.hip or torch.cuda.get_device_capability(gpu) < (8, 0)):
        return "it needs an NVIDIA GPU of compute capability 8.0 or newer"
    try:
        import triton

        if gpu is not None:
            # Builds Triton's driver module, which is where a missing C compiler shows.
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        reason = f"Triton does not load ({type(error).__name__}: {error})"
        warnings.warn(f"{reason}; slower PyTorch code runs in place of its kernels", stacklevel=1)
        return reason
    return None
