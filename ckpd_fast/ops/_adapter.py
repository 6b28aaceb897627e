"""The adapted linear layer y = x (W' + BA)ᵀ + bias, and its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.ops._backends import choose
from ckpd_fast.ops._checks import check_rows, check_shape, check_tensors
from ckpd_fast.ops._gemm import linear
from ckpd_fast.ops._probe import fixed_inputs, largest_error
from ckpd_fast.ops._triton import TRITON, with_triton

MERGED = "merged"
BACKENDS: tuple[str, ...] = (TRITON, MERGED)
_HALF = (torch.float16, torch.bfloat16)


def adapter_linear(
    x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """x (W' + BA)ᵀ + bias, differentiable in every tensor.

    `x` is (..., d_in), `frozen` is W' (d_out, d_in), `b` is (d_out, r), `a` is (r, d_in) and `bias` is (d_out,).
    The result is (..., d_out) in the dtype of `x`, or in autocast's. The other tensors have that dtype too, or
    are fp32 beside a half-precision `x`; each gradient has the dtype of its tensor.
    Backends: `"triton"`, `"merged"` (PyTorch's matmuls in the cheapest order) and `"reference"`.
    """
    weights = {"frozen": frozen, "b": b, "a": a}
    check_tensors({"x": x, **weights}, {"bias": bias})
    check_rows("x", x)
    check_shape("frozen", frozen, d_out=None, d_in=x.shape[-1])
    check_shape("b", b, d_out=frozen.shape[0], rank=None)
    check_shape("a", a, rank=b.shape[1], d_in=x.shape[-1])
    check_shape("bias", bias, d_out=frozen.shape[0])
    check_rows("b", b)
    kind = x.device.type
    autocast = x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    if autocast:
        x = x.to(torch.get_autocast_dtype(kind))
    dtypes = (*_HALF, torch.float32) if autocast else (x.dtype, torch.float32) if x.dtype in _HALF else (x.dtype,)
    for name, weight in (weights | {"bias": bias}).items():
        if weight is not None and weight.dtype not in dtypes:
            raise TypeError(f"{name}: is {weight.dtype}, but x is {x.dtype}")
    return _adapter(x, frozen, b, a, bias, backend)


def reference(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    """The three matmuls of a low-rank adapter, in the dtype of `x`."""
    dtype = x.dtype
    low_rank = F.linear(F.linear(x, a.to(dtype)), b.to(dtype))
    return F.linear(x, frozen.to(dtype), None if bias is None else bias.to(dtype)) + low_rank


def _many(tokens: int, d_out: int, d_in: int) -> bool:
    """Forming W' + BA costs r·d_out·d_in once; going through the rank costs r·(d_out + d_in) a token."""
    return tokens * (d_out + d_in) > d_out * d_in


def _merged(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    dtype = rows.dtype
    bias = None if bias is None else bias.to(dtype)
    if _many(len(rows), *frozen.shape):
        wide = torch.promote_types(dtype, torch.float32)
        # In the layout of W', so that the backward pass, which gets it transposed, reads it in order too.
        change = linear(b.to(wide), a.to(wide).T) if frozen.stride(1) == 1 else linear(a.to(wide).T, b.to(wide)).T
        return linear(rows, change.add_(frozen).to(dtype), bias)
    return linear(rows, frozen.to(dtype), bias).add_(linear(linear(rows, a.to(dtype)), b.to(dtype)))


@torch.library.custom_op("ckpd_fast::adapter_linear", mutates_args=())
def _adapter(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    backend = choose("adapter_linear", backend, x.device, with_triton({MERGED: lambda: None}, x))
    rows = x.reshape(-1, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
        if backend == TRITON and len(rows):
            from ckpd_fast.kernels import adapter

            y = adapter.linear(rows, frozen, b, a, bias)
        else:
            y = (_merged if backend == MERGED else reference)(rows, frozen, b, a, bias)
    # Not a view: autograd refuses in-place activations on a view made inside an op.
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], len(frozen)))


@_adapter.register_fake
def _(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], frozen.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.backend = inputs[5]


def _rows_product(y: Tensor, x: Tensor) -> Tensor:
    """yᵀx. oneDNN copies a transposed first operand, so the narrower one goes there."""
    return linear(y.T, x.T) if y.shape[1] <= x.shape[1] else linear(x.T, y.T).T


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, frozen, b, a = ctx.saved_tensors
    needs_x, needs_frozen, needs_b, needs_a, *rest = ctx.needs_input_grad
    (d_out, d_in), rank = frozen.shape, a.shape[0]
    rows, grad = x.reshape(-1, d_in), grad.reshape(-1, d_out).contiguous()
    dx = d_frozen = db = da = None
    with torch.autocast(x.device.type, enabled=False):
        if needs_x:
            # dx = grad (W' + BA): the forward op on the transposed layer.
            dx = _adapter(grad, frozen.T, a.T, b.T, None, ctx.backend).view(x.shape)
        b, a = b.to(x.dtype), a.to(x.dtype)
        through_rank = 2 * rank * (d_out + d_in) <= d_out * d_in or not _many(rows.shape[0], d_out, d_in)
        if needs_frozen or (needs_b and needs_a and not through_rank):
            d_frozen = _rows_product(grad, rows)
        if needs_b:
            db = _rows_product(grad, linear(rows, a)) if d_frozen is None else linear(d_frozen, a)
        if needs_a:
            da = _rows_product(linear(grad, b.T), rows) if d_frozen is None else _rows_product(b, d_frozen)
        d_bias = grad.sum(0) if rest and rest[0] else None
    return dx, d_frozen if needs_frozen else None, db, da, d_bias, None


_adapter.register_autograd(_backward, setup_context=_save)


def probe(device: torch.device, backend: str) -> float:
    """The largest relative error of the output and gradients against float64, on small fixed inputs."""
    shapes = (144, 80), (144, 8), (8, 80), (144,)
    # Few tokens and many take different routes.
    return max(largest_error(adapter_linear, fixed_inputs((n, 80), *shapes), device, backend) for n in (5, 150))
