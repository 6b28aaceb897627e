"""The causal depthwise convolution, with the arguments of causal-conv1d's `causal_conv1d_fn`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ckpd_fast.ops.backends import REFERENCE, Backend, Op, for_backward
from ckpd_fast.ops.bridges import libraries, to_mamba
from ckpd_fast.ops.checks import check_shape, check_tensors
from ckpd_fast.ops.conv import native, reference
from ckpd_fast.ops.conv.reference import WIDTH
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import needs_plain_pytorch

CONV: Op[Any] = Op(
    "causal_conv1d",
    {
        libraries.NATIVE: Backend(native, libraries.refusal),
        to_mamba.MAMBA: to_mamba.backend("causal_conv1d", "causal_conv1d_fn"),
        REFERENCE: Backend(reference),
    },
)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    seq_idx: None = None,
    initial_states: None = None,
    return_final_states: bool = False,
    final_states_out: None = None,
    backend: str = "auto",
) -> Tensor:
    """y_t = activation(bias + Σ_k weight_k x_{t − width + 1 + k}), differentiable in every tensor.

    `x` is (batch, channels, length) with any strides, `weight` is (channels, width) with a width of 2 to 4, and `bias`
    is (channels,). `activation` is None, `"silu"` or `"swish"`. The result has the shape and dtype of `x`; sums are
    float32 or wider. The arguments for packed sequences and carried states are refused.
    """
    unsupported = {"seq_idx": seq_idx, "initial_states": initial_states, "final_states_out": final_states_out}
    for name, value in (unsupported | {"return_final_states": return_final_states or None}).items():
        if value is not None:
            raise ValueError(f"{name}: packed sequences and carried states are not supported")
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation: expected None, 'silu' or 'swish', got {activation!r}")
    check_tensors({"x": x, "weight": weight}, {"bias": bias})
    check_shape("x", x, batch=None, channels=None, length=None)
    check_shape("weight", weight, channels=x.shape[1], width=None)
    check_shape("bias", bias, channels=x.shape[1])
    if not 2 <= weight.shape[1] <= WIDTH:
        raise ValueError(f"weight: expected a width of 2 to {WIDTH}, got {weight.shape[1]}")
    if backend == to_mamba.MAMBA:
        return CONV.pick(backend, x)(x, weight, bias, activation=activation)

    wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    offset = weight.new_zeros(len(weight)) if bias is None else bias
    taps = torch.cat([pad(weight.to(wide), (WIDTH - weight.shape[1], 0)).T, offset.to(wide)[None]])
    if needs_plain_pytorch(backend):
        with torch.autocast(x.device.type, enabled=False):
            return reference.forward(x, taps, activation is not None)
    return _forward(x, taps, activation is not None, backend)


def _like(x: Tensor, result: Tensor) -> Tensor:
    """With the dtype and strides that `torch.compile` was promised."""
    promised = torch.empty_like(x)
    return result if (result.dtype, result.stride()) == (x.dtype, promised.stride()) else promised.copy_(result)


@torch.library.custom_op("ckpd_fast::causal_conv1d", mutates_args=())
def _forward(x: Tensor, taps: Tensor, activate: bool, backend: str) -> Tensor:
    code = CONV.pick(backend, x, taps)
    if not x.numel():
        return torch.empty_like(x)
    with torch.autocast(x.device.type, enabled=False):
        return _like(x, code.forward(x, taps, activate))


@torch.library.custom_op("ckpd_fast::causal_conv1d_backward", mutates_args=())
def _backward(x: Tensor, taps: Tensor, activate: bool, dout: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return torch.empty_like(x), taps.new_zeros(taps.shape)
    with torch.autocast(x.device.type, enabled=False):
        dx, dtaps = CONV.pick(backend, x, taps).backward(x, taps, activate, dout)
    return _like(x, dx), dtaps


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, taps, ctx.activate, backend = inputs
    ctx.backend = for_backward(backend)
    ctx.save_for_backward(x, taps)


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, ctx.activate, dout, ctx.backend), None, None


_forward.register_fake(lambda x, *_: torch.empty_like(x))
_backward.register_fake(lambda x, taps, *_: (torch.empty_like(x), taps.new_empty(taps.shape)))
_forward.register_autograd(_differentiate, setup_context=_save)


def probe(device: torch.device, backend: str) -> float:
    """The largest relative error of a small forward and backward pass, against the reference in float64."""
    op = partial(causal_conv1d, activation="silu")
    return largest_error(op, fixed_inputs((2, 40, 19), (40, 4), (40,)), device, backend)
