"""The causal depthwise convolution, with the arguments of causal-conv1d's `causal_conv1d_fn`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

from ckpd_fast.ops import _abi, _backends, _mamba, _native
from ckpd_fast.ops._checks import check_shape, check_tensors
from ckpd_fast.ops._native import NATIVE
from ckpd_fast.ops._probe import fixed_inputs, largest_error

BACKENDS: tuple[str, ...] = (NATIVE, _mamba.MAMBA)
_WIDTH = 4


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
    if not 2 <= weight.shape[1] <= _WIDTH:
        raise ValueError(f"weight: expected a width of 2 to {_WIDTH}, got {weight.shape[1]}")
    if backend == _mamba.MAMBA:
        return _mamba.run("causal_conv1d", x, weight, bias, activation=activation)

    wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    offset = weight.new_zeros(len(weight)) if bias is None else bias
    taps = torch.cat([pad(weight.to(wide), (_WIDTH - weight.shape[1], 0)).T, offset.to(wide)[None]])
    if torch.compiler.is_exporting():  # an exported program has to run without this package
        return reference(x, taps, activation is not None)
    return _forward(x, taps, activation is not None, backend)


def reference(x: Tensor, taps: Tensor, activate: bool) -> Tensor:
    """`taps` is (5, channels): the weights, oldest first, then the bias."""
    y = conv1d(pad(x.to(taps.dtype), (_WIDTH - 1, 0)), taps[:-1].T[:, None], taps[-1], groups=x.shape[1])
    return (silu(y) if activate else y).to(x.dtype)


def _reference_backward(x: Tensor, taps: Tensor, activate: bool, dout: Tensor) -> tuple[Tensor, Tensor]:
    x, dsum, length = x.to(taps.dtype), dout.to(taps.dtype), x.shape[2]
    if activate:
        dsum = torch.ops.aten.silu_backward(dsum, reference(x, taps, False))
    earlier, later = pad(x, (_WIDTH - 1, 0)), pad(dsum, (0, _WIDTH - 1))
    dx = torch.stack([taps[_WIDTH - 1 - k, :, None] * later[..., k : k + length] for k in range(_WIDTH)]).sum(0)
    dweights = [(dsum * earlier[..., k : k + length]).sum((0, 2)) for k in range(_WIDTH)]
    return dx, torch.stack([*dweights, dsum.sum((0, 2))])


def run_native(
    library: _native.Library, x: Tensor, taps: Tensor, activate: bool, dout: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, or with `dout` the gradient of x; and the partial sums of the taps' gradient."""
    dtype = x.dtype if x.dtype in library.dtypes else torch.float32
    batch, channels, length = x.shape
    call = _abi.Conv(library.place(), batch, length, channels, _abi.DTYPES.index(dtype), activate, dout is not None)
    library.call("ckpd_conv_plan", call)
    result = torch.empty_like(x, dtype=dtype)
    views = {"x": x.to(dtype)} | ({"out": result} if dout is None else {"dx": result, "dout": dout.to(dtype)})
    dtaps = taps.new_empty(0 if dout is None else call.parts, *taps.shape)
    dense = {"taps": taps.clone(memory_format=torch.contiguous_format), "dtaps": dtaps}
    library.attach(call, {name: view.mT[:, :, None] for name, view in views.items()}, dense)
    library.call("ckpd_conv_run", call)
    return result, dtaps


def _runs_native(x: Tensor, taps: Tensor, backend: str) -> bool:
    candidates: dict[str, _backends.Refusal] = {
        NATIVE: partial(_native.refusal, x, taps),
        _mamba.MAMBA: _mamba.only_on_request,
    }
    return _backends.choose("causal_conv1d", backend, x.device, candidates) == NATIVE


def _like(x: Tensor, result: Tensor) -> Tensor:
    """With the dtype and strides that `torch.compile` was promised."""
    promised = torch.empty_like(x)
    return result if (result.dtype, result.stride()) == (x.dtype, promised.stride()) else promised.copy_(result)


@torch.library.custom_op("ckpd_fast::causal_conv1d", mutates_args=())
def _forward(x: Tensor, taps: Tensor, activate: bool, backend: str) -> Tensor:
    native = _runs_native(x, taps, backend)
    if not x.numel():
        return torch.empty_like(x)
    if native:
        return _like(x, run_native(_native.library(x.device), x, taps, activate, None)[0])
    with torch.autocast(x.device.type, enabled=False):
        return _like(x, reference(x, taps, activate))


@torch.library.custom_op("ckpd_fast::causal_conv1d_backward", mutates_args=())
def _backward(x: Tensor, taps: Tensor, activate: bool, dout: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return torch.empty_like(x), taps.new_zeros(taps.shape)
    if _runs_native(x, taps, backend):
        dx, parts = run_native(_native.library(x.device), x, taps, activate, dout)
        return _like(x, dx), parts.sum(0)
    with torch.autocast(x.device.type, enabled=False):
        dx, dtaps = _reference_backward(x, taps, activate, dout)
    return _like(x, dx), dtaps


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, taps, ctx.activate, ctx.backend = inputs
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
