"""Attention and GELU on the vector code of `csrc/cpu/blocks`, for float32 tensors on a CPU."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ckpd_fast.ops.bridges import abi, libraries


class _AttentionCall(Structure):
    """Mirrors `ckpd_attention` in `csrc/cpu/blocks/blocks.h`."""

    _fields_ = (
        ("place", abi.Place),
        *((name, c_int64) for name in ("batch", "heads", "tokens", "channels")),
        ("scale", c_double),
        *((name, abi.View) for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv")),
        ("workspace_floats", c_int64),
        ("workspace", c_void_p),
    )


class _GeluCall(Structure):
    _fields_ = ("place", abi.Place), ("count", c_int64), ("x", c_void_p), ("dout", c_void_p), ("out", c_void_p)


def _attend(scale: float, **tensors: Tensor) -> None:
    """Each tensor is (batch, heads, tokens, channels)."""
    q = tensors["q"]
    library = libraries.library(q.device)
    call = _AttentionCall(library.place(), *q.shape, scale)
    for name, tensor in tensors.items():
        batch, head, token, _ = tensor.stride()
        setattr(call, name, abi.View(tensor.data_ptr(), batch, token, head, 1))
    library.call("ckpd_attention_plan", call)
    workspace = q.new_empty(call.workspace_floats)
    call.workspace = workspace.data_ptr()
    library.call("ckpd_attention_run", call)


def _by_token(like: Tensor) -> Tensor:
    """An empty tensor whose heads lie side by side, as the linear layers on either side have them."""
    _, heads, tokens, channels = like.shape
    return like.new_empty_strided(like.shape, (tokens * heads * channels, channels, heads * channels, 1))


def _dense_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = map(_dense_channels, (q, k, v))
        ctx.save_for_backward(q, k, v)
        ctx.scale, out = scale, _by_token(q)
        _attend(scale, q=q, k=k, v=v, out=out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq, dk, dv = map(_by_token, (q, k, v))
        _attend(ctx.scale, q=q, k=k, v=v, dout=_dense_channels(dout), dq=dq, dk=dk, dv=dv)
        return dq, dk, dv, None


def _gelu(x: Tensor, dout: Tensor | None) -> Tensor:
    library, out = libraries.library(x.device), torch.empty_like(x)
    gradient = None if dout is None else dout.data_ptr()
    library.call("ckpd_gelu_run", _GeluCall(library.place(), x.numel(), x.data_ptr(), gradient, out.data_ptr()))
    return out


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x := x.contiguous())
        return _gelu(x, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        return _gelu(ctx.saved_tensors[0], dout.contiguous())
