"""Attention with masks, grouped heads and dropout, and its backward pass."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.blocks import native
from ckpd_fast.ops.blocks.pointwise import differentiable_gradients, dropout_mask
from ckpd_fast.ops.bridges import abi
from ckpd_fast.ops.bridges.libraries import NATIVE
from ckpd_fast.ops.checks import check_tensors
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import is_eager, needs_plain_pytorch

# Beyond this a head's keys and values leave the core's cache, and PyTorch's blocked kernel is the faster one.
_MOST_KEYS = 2048
_AMX = torch.cpu._is_amx_tile_supported()


def _dtype(q: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if q.dtype != torch.float64 and torch.is_autocast_enabled("cpu") else q.dtype


def attention_refusal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> str | None:
    """Why the native kernel does not take this call; None if it does."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not all(x.is_cpu and x.layout == torch.strided and not x.is_nested and x.numel() for x in tensors):
        return "it takes dense tensors on a CPU only"
    if not all(x.dtype in abi.DTYPES and (x.dtype == q.dtype or torch.is_autocast_enabled("cpu")) for x in (q, k, v)):
        return "it takes float32, float16 and bfloat16 only"
    alike = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not alike or q.shape[1] % k.shape[1] or q.shape[3] % 16 or k.shape[2] > _MOST_KEYS:
        return f"it takes (batch, heads, tokens, channels) with a multiple of 16 channels, and up to {_MOST_KEYS} keys"
    if mask is not None and (mask.ndim < 2 or not (mask.dtype == torch.bool or mask.dtype in abi.DTYPES)):
        return "it takes a mask of booleans or floats, with two axes or more"
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return "the mask needs a gradient"
    return native.absence()


def _slower(q: Tensor, *_: Tensor) -> str | None:
    return "it computes in float32, and AMX multiplies bf16 faster" if _AMX and _dtype(q) == torch.bfloat16 else None


def _reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, scale=scale, enable_gqa=grouped)


def _native(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, scale: Any, grouped: bool
) -> Tensor:
    if not grouped and k.shape[1] not in (1, q.shape[1]):
        raise ValueError(f"k: has {k.shape[1]} heads and q has {q.shape[1]}, which needs enable_gqa=True")
    if mask is not None:
        mask = (torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask).float()
    keep = dropout_mask(q, (*q.shape[:3], k.shape[2]), p) if p else None
    options = causal, q.shape[3] ** -0.5 if scale is None else float(scale), 1 / (1 - p) if p < 1 else 0.0
    apply = _Eager.apply if is_eager(q, k, v) else _attention
    return apply(q.float(), k.float(), v.float(), mask, keep, None, *options)[0].to(_dtype(q))


ATTENTION: Op[Any] = Op(
    "attention", {NATIVE: Backend(_native, attention_refusal, ("cpu",), _slower), REFERENCE: Backend(_reference)}
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str = "auto",
) -> Tensor:
    """softmax(scale · q kᵀ + mask) v, with the arguments of PyTorch's `scaled_dot_product_attention`.

    Args:
        query: (batch, heads, queries, channels). The result has its shape and dtype, or autocast's dtype.
        key: (batch, heads, keys, channels).
        value: As `key`.
        attn_mask: Broadcast to (batch, heads, queries, keys): booleans that say which keys count, or floats to add.
            A query that sees no key gives zeros.
        dropout_p: The share of weights to drop. `torch.manual_seed` fixes the mask, but each backend draws its own.
        is_causal: Whether query i sees only the keys up to i.
        scale: By default 1 / √channels.
        enable_gqa: Whether groups of neighbouring heads share one head of `key` and `value`.
        backend: `"native"` (CPU vector code, in float32) or `"reference"` (PyTorch's own).

    Example:
        >>> import torch
        >>> from ckpd_fast import ops
        >>> q, (k, v) = torch.randn(2, 9, 100, 64), torch.randn(2, 2, 3, 100, 64)
        >>> ops.attention(q, k, v, is_causal=True, enable_gqa=True).shape
        torch.Size([2, 9, 100, 64])
    """
    check_tensors({"query": query, "key": key, "value": value}, {})
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p: expected a probability, got {dropout_p}")
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if needs_plain_pytorch(backend):
        run = _reference
    elif torch.compiler.is_compiling():
        run = _reference if backend == REFERENCE or attention_refusal(*tensors) or _slower(query) else _native
    else:
        run = ATTENTION.pick(backend, *tensors)
    return run(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


_attention = torch.library.custom_op("ckpd_fast::attention", native.attention, mutates_args=())


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Any, keep: Any, dout: Tensor | None, *options: Any) -> list[Tensor]:
    return [native.by_token(x, q.shape[1]) for x in ((q,) if dout is None else (q, k, v))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[6:]


def _spelled_out(
    mask: Tensor | None, keep: Tensor | None, causal: bool, scale: float, gain: float, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """The kernel's arithmetic with a given dropout mask, in operators that have second derivatives."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = scale * q @ k.mT if mask is None else scale * q @ k.mT + mask
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (weights if keep is None else weights * keep * gain) @ v


def _backward(ctx: Any, douts: Any) -> tuple[Tensor | None, ...]:
    q, k, v, mask, keep = ctx.saved_tensors
    if torch.is_grad_enabled():
        reference = partial(_spelled_out, mask, keep, *ctx.options)
        return *differentiable_gradients(reference, (q, k, v), ctx.needs_input_grad[:3], douts[0]), *[None] * 6
    dq, dk, dv = (native.attention if is_eager(douts[0]) else _attention)(q, k, v, mask, keep, douts[0], *ctx.options)
    if k.shape[1] != q.shape[1]:
        dk, dv = (x.transpose(1, 2).unflatten(2, (k.shape[1], -1)).sum(3).transpose(1, 2) for x in (dk, dv))
    return dq, dk, dv, *[None] * 6


_attention.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    """The op without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, inputs, None)
        return tuple(native.attention(*inputs))

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, douts)


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and gradients against float64, on small fixed inputs."""
    inputs = fixed_inputs((2, 4, 37, 48), *[(2, 2, 37, 48)] * 2, dtype=dtype)
    forms = (partial(attention, is_causal=causal, enable_gqa=True) for causal in (False, True))
    return max(largest_error(form, inputs, device, backend) for form in forms)
