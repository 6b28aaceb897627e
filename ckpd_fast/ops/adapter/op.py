"""The adapted linear layer y = x (W' + BA)ᵀ + bias, and its backward pass."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.ops import tuning
from ckpd_fast.ops.adapter import merged, reference
from ckpd_fast.ops.adapter.reference import Start, joined
from ckpd_fast.ops.backends import REFERENCE, Backend, Op, for_backward
from ckpd_fast.ops.bridges import to_triton
from ckpd_fast.ops.checks import check_rows, check_shape, check_tensors
from ckpd_fast.ops.gemm import linear, multiplies_natively
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import is_eager, needs_plain_pytorch

_HALF = (torch.float16, torch.bfloat16)


def _triton(
    rows: Tensor,
    frozen: Tensor,
    b: Tensor,
    a: Tensor,
    bias: Tensor | None,
    start: Start = None,
    kept: list[Tensor] | None = None,
) -> Tensor:
    """If W' + BA is formed, it is appended to `kept`."""
    import ckpd_fast.kernels.adapter as adapter

    if not len(rows):
        return reference.forward(rows, frozen, b, a, bias, start)
    if start and (start[0].stride(), start[1].stride()) != (b.stride(), a.stride()):
        (b, a), start = joined(b, a, start), None
    tokens, rank, call = len(rows), len(a) * (2 if start else 1), (rows.device, rows.dtype)
    routes = ("merged", "fused") if adapter.can_fuse(rank) else ("merged",)
    usual = routes[adapter.fuses(tokens, frozen.numel(), rank, rows.dtype)]
    if tuning.choose("adapter kernel", routes, usual, *call, (tokens, *frozen.shape, rank)) == "fused":
        return adapter.fused(rows, frozen, b, a, bias, start)
    # What remains after the merge is a plain GEMM, and cuBLAS has that tuned for every GPU.
    tile = tuning.choose("merge tile", adapter.MERGE_TILES, adapter.USUAL_MERGE, *call, (*frozen.shape, rank))
    weight = adapter.merge(frozen, b, a, rows.dtype, start, tile)
    if kept is not None:
        kept.append(weight)
    return F.linear(rows, weight, None if bias is None else bias.to(rows.dtype))


ADAPTER: Op[Any] = Op(
    "adapter_linear",
    {
        to_triton.TRITON: to_triton.backend(_triton),
        "merged": Backend(merged.forward),
        REFERENCE: Backend(reference.forward),
    },
)


def adapter_linear(
    x: Tensor,
    frozen: Tensor,
    b: Tensor,
    a: Tensor,
    bias: Tensor | None = None,
    *,
    start: Start = None,
    backend: str = "auto",
) -> Tensor:
    """x (W' + BA)ᵀ + bias, differentiable in every tensor.

    `x` is (..., d_in), `frozen` is W' (d_out, d_in), `b` is (d_out, r), `a` is (r, d_in) and `bias` is (d_out,).
    The result is (..., d_out) in the dtype of `x`, or in autocast's. The other tensors have that dtype too, or
    are fp32 beside a half-precision `x`; each gradient has the dtype of its tensor.
    With `start`, a pair of constants B₀ and A₀ like `b` and `a`, `frozen` is the original W and W' = W − B₀A₀.
    Backends: `"triton"`, `"merged"` (PyTorch's matmuls in the cheapest order) and `"reference"`.

    Example:
        ```python
        x, frozen = torch.randn(10, 64), torch.randn(32, 64)
        b, a = torch.zeros(32, 4, requires_grad=True), torch.randn(4, 64, requires_grad=True)
        ckpd.ops.adapter_linear(x, frozen, b, a).sum().backward()
        ```
    """
    weights = {"frozen": frozen, "b": b, "a": a}
    check_tensors({"x": x, **weights}, {"bias": bias})
    check_rows("x", x)
    check_shape("frozen", frozen, d_out=None, d_in=x.shape[-1])
    check_shape("b", b, d_out=frozen.shape[0], rank=None)
    check_shape("a", a, rank=b.shape[1], d_in=x.shape[-1])
    check_shape("bias", bias, d_out=frozen.shape[0])
    check_rows("b", b)
    check_start(start, b, a)
    kind = x.device.type
    autocast = x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    if autocast:
        x = x.to(torch.get_autocast_dtype(kind))
    dtypes = (*_HALF, torch.float32) if autocast else (x.dtype, torch.float32) if x.dtype in _HALF else (x.dtype,)
    for name, weight in (weights | {"bias": bias}).items():
        if weight is not None and weight.dtype not in dtypes:
            raise TypeError(f"{name}: is {weight.dtype}, but x is {x.dtype}")
    if needs_plain_pytorch(backend):
        return reference.forward(x, frozen, b, a, bias, start)
    if x.is_cuda and is_eager(x, frozen, b, a):
        if (forward := ADAPTER.pick(backend, x, frozen, a)) is reference.forward:
            return forward(x, frozen, b, a, bias, start)  # PyTorch's own route, its backward pass included
        return _Eager.apply(x, frozen, b, a, bias, (forward, backend), *(start or (None, None)))
    if backend != "auto" or not x.is_cpu or torch.compiler.is_compiling():
        return _adapter(x, frozen, b, a, bias, backend, *(start or ()))
    if x.dtype in _HALF and not multiplies_natively(x.dtype):
        # Emulated half-precision matmuls take several times as long as float32 ones.
        return _on_cpu(x.float(), frozen, b, a, bias, start).to(x.dtype)
    return _on_cpu(x, frozen, b, a, bias, start)


def check_start(start: Start, b: Tensor | None, a: Tensor | None) -> None:
    for given, factor in zip(start, (b, a), strict=True) if start else ():
        if factor is None or (given.shape, given.dtype, given.device) != (factor.shape, factor.dtype, factor.device):
            raise ValueError("start: expected B₀ and A₀ with the shapes, dtypes and device of b and a")
        if given.requires_grad:
            raise ValueError("start: B₀ and A₀ get no gradient, so detach them")


def _on_cpu(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, start: Start) -> Tensor:
    """With few tokens, autograd's own backward pass is the cheapest, and entering the op would be a third slower."""
    if merged.many_tokens(x.numel() // x.shape[-1], *frozen.shape):
        return _adapter(x, frozen, b, a, bias, "auto", *(start or ()))
    with torch.autocast("cpu", enabled=False):
        return ADAPTER.pick("auto", x, frozen, a)(x, frozen, b, a, bias, start)


@torch.library.custom_op("ckpd_fast::adapter_linear", mutates_args=())
def _adapter(
    x: Tensor,
    frozen: Tensor,
    b: Tensor,
    a: Tensor,
    bias: Tensor | None,
    backend: str,
    b0: Tensor | None = None,
    a0: Tensor | None = None,
) -> Tensor:
    return _on_rows(ADAPTER.pick(backend, x, frozen, a), x, frozen, b, a, bias, b0, a0)


def _on_rows(
    forward: Any,
    x: Tensor,
    frozen: Tensor,
    b: Tensor,
    a: Tensor,
    bias: Tensor | None,
    b0: Tensor | None,
    a0: Tensor | None,
) -> Tensor:
    start = None if b0 is None else (b0, a0)
    with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
        y = forward(x.reshape(-1, x.shape[-1]), frozen, b, a, bias, start)
    # Not a view: autograd refuses in-place activations on a view made inside an op.
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], frozen.shape[0]))


@_adapter.register_fake
def _(x: Tensor, frozen: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], frozen.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], *inputs[6:])
    ctx.backend = for_backward(inputs[5])


def _rows_product(y: Tensor, x: Tensor) -> Tensor:
    """yᵀx. oneDNN copies a transposed first operand, so the narrower one goes there."""
    if y.is_cuda:
        return y.T.mm(x)
    return linear(y.T, x.T) if y.shape[1] <= x.shape[1] else linear(x.T, y.T).T


def _input_gradient(grad: Tensor, saved: tuple[Any, ...], backend: str) -> Tensor:
    """grad (W' + BA): the forward op on the transposed layer, unless that sum was kept."""
    frozen, b, a, b0, a0, *kept = saved
    start = (None, None) if b0 is None else (a0.T, b0.T)
    if torch.is_grad_enabled() or not is_eager(grad, frozen, b, a):  # a second derivative is wanted, or a trace
        return _adapter(grad, frozen.T, a.T, b.T, None, backend, *start)
    if kept:
        return grad.mm(kept[0])
    layer = frozen.T, a.T, b.T
    return _on_rows(ADAPTER.pick(backend, grad, layer[0], layer[2]), grad, *layer, None, *start)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, frozen, b, a = (saved := ctx.saved_tensors)[:4]
    needs_x, needs_frozen, needs_b, needs_a, *rest = ctx.needs_input_grad
    (d_out, d_in), rank = frozen.shape, a.shape[0]
    rows, grad = x.reshape(-1, d_in), grad.reshape(-1, d_out).contiguous()
    dx = d_frozen = db = da = None
    with torch.autocast(x.device.type, enabled=False):
        if needs_x:
            dx = _input_gradient(grad, saved[1:], ctx.backend).view(x.shape)
        b, a = b.to(x.dtype), a.to(x.dtype)
        through_rank = 2 * rank * (d_out + d_in) <= d_out * d_in or not merged.many_tokens(rows.shape[0], d_out, d_in)
        if needs_frozen or (needs_b and needs_a and not through_rank):
            d_frozen = _rows_product(grad, rows)
        if needs_b:
            db = _rows_product(grad, linear(rows, a)) if d_frozen is None else linear(d_frozen, a)
        if needs_a:
            da = _rows_product(linear(grad, b.T), rows) if d_frozen is None else _rows_product(b, d_frozen)
        d_bias = grad.sum(0) if rest and rest[0] else None
    return dx, d_frozen if needs_frozen else None, db, da, d_bias, None, None, None


_adapter.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    """The op without the dispatcher. It keeps W' + BA for the backward pass where that takes less memory than x."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor | None, route: Any, *start: Any
    ) -> Tensor:
        (forward, backend), kept = route, list[Tensor]()
        if forward is _triton and x.numel() >= frozen.numel():
            forward = partial(_triton, kept=kept)
        y = _on_rows(forward, x, frozen, b, a, bias, *start)
        ctx.save_for_backward(x, frozen, b, a, *start, *kept)
        ctx.backend = for_backward(backend)
        return y

    backward = staticmethod(_backward)


def _started(x: Tensor, frozen: Tensor, b: Tensor, a: Tensor, bias: Tensor, backend: str) -> Tensor:
    return adapter_linear(x, frozen, b, a, bias, start=(b.detach() / 2, a.detach().flip(0)), backend=backend)


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and gradients against float64, on small fixed inputs."""
    shapes = (144, 80), (144, 8), (8, 80), (144,)
    errors = []
    for tokens in (5, 40, 400):  # each takes another route
        x, *weights = fixed_inputs((tokens, 80), *shapes)
        errors += [largest_error(op, [x.to(dtype), *weights], device, backend) for op in (adapter_linear, _started)]
    return max(errors)
