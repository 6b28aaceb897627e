"""Sends a model's calls of attention and GELU to our kernels, whichever library the model comes from."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.blocks import native
from ckpd_fast.ops.bridges import libraries
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import is_eager

# The backward pass holds two (tokens, tokens) matrices on each thread. PyTorch's kernel holds neither.
_MOST_TOKENS = 1500


def _refusal(*tensors: Tensor) -> str | None:
    if not all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in tensors):
        return "it takes float32 on a CPU only"
    return libraries.refusal(tensors[0])


def _attention_refusal(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not (q.ndim == 4 and q.shape == k.shape == v.shape and q.shape[3] % 16 == 0 and q.shape[2] <= _MOST_TOKENS):
        return f"it takes self-attention over at most {_MOST_TOKENS} tokens, in heads of a multiple of 16 channels"
    return _refusal(q, k, v)


ATTENTION: Op[Any] = Op(
    "attention",
    {
        libraries.NATIVE: Backend(native.Attention.apply, _attention_refusal, ("cpu",)),
        REFERENCE: Backend(lambda q, k, v, scale: F.scaled_dot_product_attention(q, k, v, scale=scale)),
    },
)
GELU: Op[Any] = Op(
    "gelu", {libraries.NATIVE: Backend(native.Gelu.apply, _refusal, ("cpu",)), REFERENCE: Backend(F.gelu)}
)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, *, backend: str = "auto") -> Tensor:
    """softmax(scale · q kᵀ) v, for (batch, heads, tokens, channels)."""
    return ATTENTION.pick(backend, q, k, v)(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale)


def gelu(x: Tensor, *, backend: str = "auto") -> Tensor:
    return GELU.pick(backend, x)(x)


def _is_off(option: object) -> bool:
    return not isinstance(option, Tensor) and option in (None, False, "none")


class FastBlocks(TorchFunctionMode):
    """Takes the calls that have no mask, dropout or other option. Their results are as exact as PyTorch's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.gelu or func is F.scaled_dot_product_attention:
            plain = all(_is_off(value) for key, value in kwargs.items() if key != "scale")
            if plain and len(args) == (1 if func is F.gelu else 3) and is_eager(*args):
                return gelu(*args) if func is F.gelu else attention(args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def probe_attention(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and gradients against float64, on small fixed inputs."""
    return largest_error(attention, fixed_inputs(*[(2, 3, 37, 48)] * 3, dtype=dtype), device, backend)


def probe_gelu(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    return largest_error(gelu, fixed_inputs((7, 111), dtype=dtype), device, backend)
