"""A plain fp32 linear layer on the faster of the two matmul libraries in PyTorch's CPU builds."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckpd_fast.ops import tuning

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_SMALLEST = 1 << 23
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_X86 = platform.machine() in ("x86_64", "AMD64")


@cache
def onednn_is_faster() -> bool:
    """PyTorch sends fp32 matmuls to MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it."""
    info = Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    return amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def default_library() -> Iterator[None]:
    """Keep `linear` on PyTorch's own choice, so that a benchmark's two sides have the same matmul."""
    with tuning.forcing({"linear": "pytorch"}):
        yield


def _takes_onednn(input: Tensor, weight: Tensor) -> bool:
    default, sizes = "onednn" if onednn_is_faster() else "pytorch", (input.numel() // weight.shape[1], *weight.shape)
    return tuning.choose("linear", ("pytorch", "onednn"), default, input.device, input.dtype, sizes) == "onednn"


_NATIVE_HALVES = {
    torch.bfloat16: torch.cpu._is_avx512_bf16_supported(),
    torch.float16: torch.cpu._is_amx_fp16_supported(),
}


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether an x86 CPU has instructions for this half precision. Others are taken at their word."""
    return _NATIVE_HALVES[dtype] or not _X86


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. oneDNN takes the call where it is faster and no gradient is being recorded."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if (
        all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)
        and not any(
            t.layout != torch.strided or t.is_nested or (t.requires_grad and torch.is_grad_enabled()) for t in tensors
        )
        and not torch.is_autocast_enabled("cpu")
        and input.ndim >= weight.ndim == 2
        and input.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and input.numel() * len(weight) >= _SMALLEST
        and _HAS_ONEDNN
        and _takes_onednn(input, weight)
    ):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(
            input, dense, bias if bias is None else bias.contiguous(), "none", [], ""
        )
    return F.linear(input, weight, bias)


class FastLinears(TorchFunctionMode):
    """Sends every `F.linear` of a model through `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))
