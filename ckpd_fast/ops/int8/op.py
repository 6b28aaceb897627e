"""The linear layer y = x (W' + BA)ᵀ + bias with W' applied in int8, and its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ckpd_fast.ops.adapter import Start, adapter_linear, check_start, joined
from ckpd_fast.ops.backends import REFERENCE, Backend, Op, for_backward
from ckpd_fast.ops.checks import check_rows, check_shape, check_tensors
from ckpd_fast.ops.gemm import linear
from ckpd_fast.ops.int8 import native, reference
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import is_eager, needs_plain_pytorch
from ckpd_fast.runtime import has_fast_bf16

FLOAT = "float"


def _trains(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _unless_training(x: Tensor, weight: Tensor) -> str | None:
    return "the weight needs a gradient" if _trains(weight) else None


def _unrounded(
    x: Tensor, weight: Tensor, bias: Tensor | None, b: Tensor | None, a: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    return reference.around(lambda rows: linear(rows, weight.to(x.dtype)), x, bias, b, a, *rest[2:])


def _halved(
    x: Tensor, weight: Tensor, bias: Tensor | None, b: Tensor | None, a: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    return reference.around(lambda rows: F.linear(rows.bfloat16(), weight.bfloat16()).float(), x, bias, b, a, *rest[2:])


def _unless_bf16(x: Tensor, weight: Tensor) -> str | None:
    fits = x.is_cpu and x.dtype == torch.float32 and has_fast_bf16(x.device)
    return _unless_training(x, weight) or (None if fits else "it needs a CPU with bf16 instructions")


INT8: Op[Any] = Op(
    "int8_linear",
    {
        "native": Backend(native.forward, lambda *tensors: _unless_training(*tensors) or native.refusal(*tensors)),
        FLOAT: Backend(_unrounded),
        # Only `ckpd tune` gets this far, where it finds AMX faster in bf16 than in int8.
        "bf16": Backend(_halved, _unless_bf16, ("cpu",)),
        REFERENCE: Backend(reference.forward, _unless_training, ()),
    },
)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    b: Tensor | None = None,
    a: Tensor | None = None,
    *,
    mean: Tensor | None = None,
    std: Tensor | None = None,
    start: Start = None,
    keep: Tensor | None = None,
    exact_first: bool = False,
    backend: str = "auto",
) -> Tensor:
    """x (W' + BA)ᵀ + bias, with x and the frozen W' rounded to int8 for their product. BA and the bias stay exact.

    Each row of x and of W' is rounded on a scale of its own, so nothing saturates. The error is 1 to 2% of
    (x − mean) W'ᵀ. A row with NaN or infinity gives a row of NaN. W' is packed on the first call, and again after any
    write to it. The gradient of x is an int8 product too.

    Args:
        x: (..., d_in). The result is (..., d_out) in its dtype, or in autocast's.
        weight: W', (d_out, d_in), in floating point.
        bias: (d_out,).
        b: B, (d_out, r), if there is an adapter.
        a: A, (r, d_in), with `b`.
        mean: The usual mean of each input channel, (d_in,). With it, only what a row has beyond a multiple of the mean
            and a constant is rounded, and a sequence whose rows share some other large offset is computed exactly.
        std: The usual spread of each input channel, (d_in,). It keeps large channels from drowning the others.
        start: Constants B₀ and A₀ like `b` and `a`. `weight` is then the original W, and W' = W − B₀A₀.
        keep: Dropout's mask on the input of A: booleans in the shape of `x`. Nothing is rescaled.
        exact_first: Whether the first token of each sequence, `x[..., 0, :]`, is computed without rounding. A language
            model gives it activations a thousand times the usual size, which its last layers have to cancel.
        backend: `"native"` (x86 vector code), `"reference"` (the same rounding in PyTorch) or `"float"` (no rounding).
            `"auto"` takes `"float"` on a GPU, on other processors, for float64 and for a weight that needs a gradient.

    Example:
        >>> import torch
        >>> from ckpd_fast import ops
        >>> x, weight = torch.randn(100, 384), torch.randn(1536, 384)
        >>> y = ops.int8_linear(x, weight)
        >>> bool((y - x @ weight.T).norm() < 0.02 * y.norm())
        True
    """
    if has_torch_function_unary(x):
        # This is how `calibrate` sees the layers of a quantized model.
        return handle_torch_function(
            int8_linear,
            (x,),
            x,
            weight,
            bias,
            b,
            a,
            mean=mean,
            std=std,
            start=start,
            keep=keep,
            exact_first=exact_first,
            backend=backend,
        )
    _check(x, weight, bias, b, a, mean, std)
    check_start(start, b, a)
    if keep is not None and (a is None or (keep.dtype, keep.shape, keep.device) != (torch.bool, x.shape, x.device)):
        raise ValueError("keep: expected booleans with the shape and device of x, beside b and a")
    if needs_plain_pytorch(backend):
        return _exact(x, weight, bias, b, a, start, keep)
    if backend == FLOAT or _trains(weight) or (backend == "auto" and not x.is_cpu):
        if not torch.compiler.is_compiling():
            INT8.pick(backend, x, weight)
        return _exact(x, weight, bias, b, a, start, keep)
    dtype, kind = x.dtype, x.device.type
    wide = torch.promote_types(dtype, torch.float32)
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    x, bias, b, a = (t if t is None or t.dtype == wide else t.to(wide) for t in (x, bias, b, a))  # type: ignore[assignment]
    b0, a0 = (start[0].to(wide), start[1].to(wide)) if start else (None, None)
    y = _apply(x, weight, bias, b, a, mean, std, backend, b0, a0, keep, False, exact_first)[0]
    return y if dtype == wide else y.to(dtype)


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
) -> None:
    check_tensors({"x": x, "weight": weight}, {"bias": bias, "b": b, "a": a, "mean": mean, "std": std})
    check_rows("x", x)
    check_shape("weight", weight, d_out=None, d_in=x.shape[-1])
    d_out, d_in = weight.shape
    if d_out == 0:
        raise ValueError(f"weight: expected at least one output channel, got {tuple(weight.shape)}")
    check_shape("bias", bias, d_out=d_out)
    check_shape("mean", mean, d_in=d_in)
    check_shape("std", std, d_in=d_in)
    if (b is None) != (a is None):
        raise ValueError("b and a: give both or neither")
    if b is not None:
        check_shape("b", b, d_out=d_out, rank=None)
        check_shape("a", a, rank=b.shape[1], d_in=d_in)
        check_rows("b", b)


def _exact(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    start: Start,
    keep: Tensor | None,
) -> Tensor:
    if b is None or a is None:
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if keep is None:
        return adapter_linear(x, weight, b, a, bias, start=start)
    b, a = joined(b, a, start)
    return _exact(x, weight, bias, None, None, None, None) + F.linear(F.linear(x * keep, a.to(x.dtype)), b.to(x.dtype))


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
    backend: str,
    b0: Tensor | None,
    a0: Tensor | None,
    keep: Tensor | None,
    transposed: bool,
    exact_first: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and x Aᵀ (rows, r) for the backward pass."""
    rank = 0 if a is None else len(a)
    if b is not None and a is not None and b0 is not None and a0 is not None:
        b, a = joined(b, a, (b0, a0))
    y, low = INT8.pick(backend, x, weight)(x, weight, bias, b, a, mean, std, keep, transposed)
    if exact_first and x.ndim > 2 and x.shape[-2] > 1 and x.numel():
        with torch.autocast(x.device.type, enabled=False):
            first = F.linear(x[..., 0, :].to(weight.dtype), weight).to(y.dtype)
            first = first if bias is None else first + bias
            y[..., 0, :] = first if b is None else first + F.linear(low.view(*x.shape[:-1], -1)[..., 0, :], b)
    return y, low if b0 is None else low[:, :rank].clone(memory_format=torch.contiguous_format)


_int8 = torch.library.custom_op("ckpd_fast::int8_linear", _forward, mutates_args=())


@_int8.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, b: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    rank = 0 if b is None else b.shape[1]
    return x.new_empty(*x.shape[:-1], weight.shape[0]), x.new_empty(x.numel() // x.shape[-1], rank)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, b, a, _, _, backend, b0, a0, keep, ctx.transposed, _ = inputs
    # Only A's gradient needs x, which is most of what a layer would keep.
    ctx.save_for_backward(x if a is not None and a.requires_grad else None, weight, b, a, output[1], b0, a0, keep)
    ctx.backend = for_backward(backend)
    ctx.mark_non_differentiable(output[1])


def _factor_gradient(low: Tensor, rows: Tensor, keep: Tensor | None, backend: str) -> Tensor:
    """lowᵀ (rows · keep)."""
    traced = torch.is_grad_enabled() or not is_eager(low, rows)
    if traced or backend == REFERENCE or native.refusal(rows, low):
        return low.T @ (rows if keep is None else rows * keep)
    return native.factor_gradient(low, rows, keep)


def _rows_with_gradient(rows: Tensor) -> Tensor | None:
    """Their numbers, if enough rows are all zero to be worth leaving out: padding, and tokens that no head reads."""
    if torch.is_grad_enabled() or not is_eager(rows) or 8 * int(rows[:, 0].count_nonzero()) >= 7 * len(rows):
        return None
    least, most = rows.aminmax(dim=1)
    return ((least != 0) | (most != 0)).nonzero()[:, 0]


def _backward(ctx: Any, grad: Tensor | None, unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 13
    x, weight, b, a, low, b0, a0, keep = ctx.saved_tensors
    needs_x, _, needs_bias, needs_b, needs_a = (*ctx.needs_input_grad, False, False, False)[:5]
    (d_out, d_in), backend = weight.shape, ctx.backend
    rows, mask = grad.reshape(-1, d_out), None if keep is None else keep.flatten(0, -2) if keep.ndim > 1 else keep[None]
    x = None if x is None else x.reshape(-1, d_in)
    if (live := _rows_with_gradient(rows)) is not None:
        rows, low, x, mask = (None if t is None else t.index_select(0, live) for t in (rows, low, x, mask))  # type: ignore[assignment]
    on_x, on_y = (None, mask) if ctx.transposed else (mask, None)
    dx = db = da = back = None
    with torch.autocast(grad.device.type, enabled=False):
        if needs_x:
            # dx = grad (W' + BA): the forward op on the transposed layer, which gives grad B as well.
            factors = (None, None) if b is None else (a.T, b.T)
            start = (None, None) if b0 is None else (a0.T, b0.T)
            dx, back = _apply(
                rows, weight.T, None, *factors, None, None, backend, *start, mask, not ctx.transposed, False
            )
            if live is not None:
                dx = dx.new_zeros(grad.numel() // d_out, d_in).index_copy_(0, live, dx)
            dx = dx.view(*grad.shape[:-1], d_in)
        if torch.is_grad_enabled() and (needs_b or needs_a):
            # This pass will be differentiated, and the op's second output has no derivative.
            if x is None:
                raise RuntimeError('int8_linear has no second derivative with a fixed A; use backend="float"')
            low, back = (x if on_x is None else x * on_x) @ a.T, None
        if needs_b:
            db = _factor_gradient(low, rows, on_y, backend).T
        if needs_a:
            back = (rows if on_y is None else rows * on_y) @ b if back is None else back
            da = _factor_gradient(back, x, on_x, backend)
        return dx, None, rows.sum(0) if needs_bias else None, db, da, *[None] * 8


_int8.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        ctx.set_materialize_grads(False)
        return output

    backward = staticmethod(_backward)


def _apply(*inputs: Any) -> tuple[Tensor, Tensor]:
    """Eager calls skip the dispatcher, whose first use imports `torch._dynamo`: a second of every short command."""
    if not is_eager(*inputs[:2]):
        return _int8(*inputs)
    return _Eager.apply(*inputs) if torch.is_grad_enabled() else _forward(*inputs)


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and gradients against the unrounded layer in float64."""
    x, weight, *trained = fixed_inputs((200, 80), (144, 80), (144,), (144, 8), (8, 80))
    trained[-1] /= 8

    def layer(x: Tensor, *trained: Tensor, backend: str) -> Tensor:
        return int8_linear(x, weight.to(trained[0]), *trained, backend=FLOAT if x.dtype == torch.float64 else backend)

    return largest_error(layer, [x.to(dtype), *trained], device, backend)
