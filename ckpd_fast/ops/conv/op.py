"""The causal depthwise convolution, with the arguments of causal-conv1d's `causal_conv1d_fn`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ckpd_fast.ops.backends import REFERENCE, Backend, Op, for_backward
from ckpd_fast.ops.bridges import libraries, to_mamba
from ckpd_fast.ops.checks import check_integers, check_shape, check_tensors
from ckpd_fast.ops.conv import native, reference
from ckpd_fast.ops.conv.reference import WIDTH
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import needs_plain_pytorch

CONV: Op[Any] = Op(
    "causal_conv1d",
    {
        libraries.NATIVE: Backend(native, libraries.refusal),
        to_mamba.MAMBA: to_mamba.backend(
            "causal_conv1d", "causal_conv1d_fn", "causal_conv1d_cuda", "reinstall causal-conv1d where nvcc is found"
        ),
        REFERENCE: Backend(reference),
    },
)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *in_order: Any,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """y_t = activation(bias + Σ_k weight_k x_{t − width + 1 + k}), differentiable in every floating-point tensor.

    Args:
        x: (batch, channels, length), with any strides.
        weight, bias: (channels, width) with a width of 2 to 4, and (channels,).
        in_order: The next five arguments by position, as causal-conv1d takes them.
        seq_idx: (batch, length) integers, for packed sequences: a token sees only those with its own number. A
            negative one is padding, and gives zeros.
        initial_states: (batch, channels, width − 1), the inputs before the first.
        return_final_states: Also return the last width − 1 inputs, in `final_states_out` if that is given.
        activation: None, `"silu"` or `"swish"`.

    The result has the shape and dtype of `x`; sums are float32 or wider.

    Example:
        ```python
        x, weight = torch.randn(2, 8, 100), torch.randn(8, 4)
        y = ckpd.ops.causal_conv1d(x, weight, activation="silu")  # (2, 8, 100)
        ```
    """
    if in_order:
        named = seq_idx, initial_states, return_final_states or None, final_states_out, activation
        if len(in_order) > len(named) or any(value is not None for value in named[: len(in_order)]):
            raise TypeError("causal_conv1d takes at most 8 positional arguments, and none of them again by name")
        seq_idx, initial_states, return_final_states, final_states_out, activation = in_order + named[len(in_order) :]
    states = {"initial_states": initial_states, "final_states_out": final_states_out}
    check_tensors({"x": x, "weight": weight}, {"bias": bias} | states)
    check_shape("x", x, batch=None, channels=None, length=None)
    lag = check_filter(x, weight, bias, activation) - 1
    for name, tensor in states.items():
        check_shape(name, tensor, batch=x.shape[0], channels=x.shape[1], kept=lag)
    check_integers("seq_idx", seq_idx, x.device, batch=x.shape[0], length=x.shape[2])
    if seq_idx is not None and return_final_states:
        raise ValueError("return_final_states: packed sequences have no single final state; leave out seq_idx")
    if backend == to_mamba.MAMBA:
        carried = seq_idx, initial_states, return_final_states, final_states_out
        return CONV.pick(backend, x)(x, weight, bias, *carried, activation)

    wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    offset = weight.new_zeros(weight.shape[0]) if bias is None else bias
    taps = torch.cat([pad(weight.to(wide), (WIDTH - weight.shape[1], 0)).T, offset.to(wide)[None]])
    if initial_states is not None and seq_idx is not None and x.shape[2]:
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, lag), seq_idx], 1)
    with torch.autocast(x.device.type, enabled=False):
        whole = x if initial_states is None else torch.cat([initial_states, x], 2)
        inputs = whole, taps, activation is not None
        seq_idx = seq_idx if x.shape[2] else None
        y = reference.forward(*inputs, seq_idx) if needs_plain_pytorch(backend) else _forward(*inputs, backend, seq_idx)
    y = y if initial_states is None else y[..., lag:].to(x.dtype)
    if not return_final_states:
        return y
    last = pad(whole[..., -lag:], (max(0, lag - whole.shape[2]), 0)).to(x.dtype)
    return y, last if final_states_out is None else final_states_out.copy_(last)


def check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> int:
    """The filter's width."""
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation: expected None, 'silu' or 'swish', got {activation!r}")
    check_shape("weight", weight, channels=x.shape[1], width=None)
    check_shape("bias", bias, channels=x.shape[1])
    if not 2 <= weight.shape[1] <= WIDTH:
        raise ValueError(f"weight: expected a width of 2 to {WIDTH}, got {weight.shape[1]}")
    return weight.shape[1]


def _like(x: Tensor, result: Tensor) -> Tensor:
    """With the dtype and strides that `torch.compile` was promised."""
    promised = torch.empty_like(x)
    return result if (result.dtype, result.stride()) == (x.dtype, promised.stride()) else promised.copy_(result)


@torch.library.custom_op("ckpd_fast::causal_conv1d", mutates_args=())
def _forward(x: Tensor, taps: Tensor, activate: bool, backend: str, sequences: Tensor | None = None) -> Tensor:
    code = CONV.pick(backend, x, taps)
    if not x.numel():
        return torch.empty_like(x)
    with torch.autocast(x.device.type, enabled=False):
        return _like(x, code.forward(x, taps, activate, sequences))


@torch.library.custom_op("ckpd_fast::causal_conv1d_backward", mutates_args=())
def _backward(
    x: Tensor, taps: Tensor, activate: bool, dout: Tensor, backend: str, sequences: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return torch.empty_like(x), taps.new_zeros(taps.shape)
    with torch.autocast(x.device.type, enabled=False):
        dx, dtaps = CONV.pick(backend, x, taps).backward(x, taps, activate, dout, sequences)
    return _like(x, dx), dtaps


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, taps, ctx.activate, backend, sequences = inputs
    ctx.backend = for_backward(backend)
    ctx.save_for_backward(x, taps, sequences)


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    x, taps, sequences = ctx.saved_tensors
    return *_backward(x, taps, ctx.activate, dout, ctx.backend, sequences), *[None] * (len(ctx.needs_input_grad) - 2)


_forward.register_fake(lambda x, *_: torch.empty_like(x))
_backward.register_fake(lambda x, taps, *_: (torch.empty_like(x), taps.new_empty(taps.shape)))
_forward.register_autograd(_differentiate, setup_context=_save)


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of a small forward and backward pass, against the reference in float64."""

    def packed(x: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Tensor:
        seq_idx = (torch.arange(19, dtype=torch.int32, device=x.device) // 7).repeat(2, 1)
        return causal_conv1d(x.mT.contiguous().mT, weight, bias, seq_idx, activation="silu", backend=backend)

    inputs = fixed_inputs((2, 40, 19), (40, 4), (40,), dtype=dtype)
    return max(largest_error(op, inputs, device, backend) for op in (partial(causal_conv1d, activation="silu"), packed))
