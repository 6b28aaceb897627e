"""The adapted linear layer y = x (W' + BA)ᵀ + bias, and its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.ops._backends import REFERENCE, choose
from ckpd_fast.ops._operands import HALF, check_operand, check_rows, check_shape, relative_error

BACKENDS = ("merged", REFERENCE)


def adapter_linear(
    x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """x (W' + BA)ᵀ + bias, differentiable in every tensor.

    `x` is (..., d_in), `frozen` is W' (d_out, d_in), `b` is (d_out, r), `a` is (r, d_in) and `bias` is (d_out,).
    The result is (..., d_out) in the dtype of `x`, or in autocast's. The other tensors have that dtype too, or
    are fp32 beside a half-precision `x`; each gradient has the dtype of its tensor.
    """
    check_operand("x", x)
    check_rows("x", x)
    device = x.device
    autocast = x.dtype != torch.float64 and device.type != "meta" and torch.is_autocast_enabled(device.type)
    if autocast:
        x = x.to(torch.get_autocast_dtype(device.type))
    dtypes = (*HALF, torch.float32) if autocast else (x.dtype, torch.float32) if x.dtype in HALF else (x.dtype,)
    weights = {"frozen": frozen, "b": b, "a": a} | ({} if bias is None else {"bias": bias})
    for name, weight in weights.items():
        check_operand(name, weight, device)
        if weight.dtype not in dtypes:
            raise TypeError(f"{name}: is {weight.dtype}, but x is {x.dtype}")
        if name != "bias" and weight.ndim != 2:
            raise ValueError(f"{name}: expected a matrix, got shape {tuple(weight.shape)}")
    d_out, d_in = frozen.shape
    check_shape("x", x, *x.shape[:-1], d_in)
    check_shape("b", b, d_out, b.shape[1])
    check_shape("a", a, b.shape[1], d_in)
    if bias is not None:
        check_shape("bias", bias, d_out)
    return _adapter(x, frozen, b, a, bias, backend)


def reference(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    """The three matmuls of a low-rank adapter, in the dtype of `x`."""
    dtype = x.dtype
    low_rank = F.linear(F.linear(x, a.to(dtype)), b.to(dtype))
    return F.linear(x, frozen.to(dtype), None if bias is None else bias.to(dtype)) + low_rank


def _many(tokens: int, d_out: int, d_in: int) -> bool:
    """Forming W' + BA costs r·d_out·d_in once; going through the rank costs r·(d_out + d_in) a token."""
    return tokens * (d_out + d_in) > d_out * d_in


def _product(rows: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None) -> Tensor:
    dtype = rows.dtype
    bias = None if bias is None else bias.to(dtype)
    if _many(len(rows), *frozen.shape):
        wide = torch.promote_types(dtype, torch.float32)
        return F.linear(rows, torch.addmm(frozen.to(wide), b.to(wide), a.to(wide)).to(dtype), bias)
    return F.linear(rows, frozen.to(dtype), bias).addmm_(rows @ a.to(dtype).T, b.to(dtype).T)


@torch.library.custom_op("ckpd_fast::adapter_linear", mutates_args=())
def _adapter(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    backend = choose("adapter_linear", backend, x.device, {"merged": lambda: None})
    rows = x.reshape(-1, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        y = (_product if backend == "merged" else reference)(rows, frozen, b, a, bias)
    # Not a view: autograd refuses in-place activations on a view made inside an op.
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], len(frozen)))


@_adapter.register_fake
def _(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], frozen.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.backend = inputs[5]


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
            d_frozen = grad.T @ rows
        if needs_b:
            db = grad.T @ (rows @ a.T) if d_frozen is None else d_frozen @ a.T
        if needs_a:
            da = (grad @ b).T @ rows if d_frozen is None else b.T @ d_frozen
        d_bias = grad.sum(0) if rest and rest[0] else None
    return dx, d_frozen if needs_frozen else None, db, da, d_bias, None


_adapter.register_autograd(_backward, setup_context=_save)


def probe(device: torch.device, backend: str) -> float:
    """The largest relative error of the output and gradients against float64, on small fixed inputs."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for tokens in (5, 150):
        shapes = (tokens, 80), (144, 80), (144, 8), (8, 80), (144,), (tokens, 144)
        *inputs, grad = (torch.randn(shape, generator=generator) for shape in shapes)
        ours = [t.to(device).requires_grad_() for t in inputs]
        exact = [t.detach().double().requires_grad_() for t in inputs]
        with torch.enable_grad():
            y, y_exact = adapter_linear(*ours, backend=backend), reference(*exact)
        errors.append(relative_error(y, y_exact))
        grads = torch.autograd.grad(y, ours, grad.to(device)), torch.autograd.grad(y_exact, exact, grad.double())
        errors += map(relative_error, *grads)
    return max(errors)
