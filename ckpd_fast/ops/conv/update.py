"""Decoding steps of the causal convolution, with the arguments of causal-conv1d's `causal_conv1d_update`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.bridges import abi, libraries, to_steps
from ckpd_fast.ops.checks import check_integers, check_shape, check_tensors, check_writable
from ckpd_fast.ops.conv.op import check_filter
from ckpd_fast.ops.in_place import needs_reference, on_rows
from ckpd_fast.ops.probe import fixed_inputs, step_error


def _native(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
    sizes = *x.shape, state.shape[2], weight.shape[1], activate
    return to_steps.run("ckpd_conv_step_run", abi.ConvStep, sizes, (state, x, weight, bias), ("bct", "bct", "ct", "c"))


def _reference(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    whole, width = torch.cat([state.to(wide), x.to(wide)], 2), weight.shape[1]
    first = state.shape[2] - width + 1
    y = torch.stack([whole.narrow(2, first + k, x.shape[2]) * weight[:, k, None] for k in range(width)]).sum(0)
    y = y if bias is None else y + bias[:, None]
    state.copy_(whole[..., -state.shape[2] :])
    return (silu(y) if activate else y).to(x.dtype).contiguous()


CONV_STEP: Op[Any] = Op(
    "causal_conv1d_update", {libraries.NATIVE: Backend(_native, libraries.refusal), REFERENCE: Backend(_reference)}
)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """`causal_conv1d` of new tokens after those in `conv_state`, which takes them in, in place.

    Args:
        x: (batch, channels) or (batch, channels, length). The result has its shape and dtype.
        conv_state: (batch, channels, kept), oldest first, with kept ≥ width − 1.
        cache_seqlens: (batch,) tokens seen so far. `conv_state` is then a ring, with token t at t mod kept.
        conv_state_indices: (batch,) distinct rows of a larger `conv_state`. A negative one is skipped, and gives zeros.

    Example:
        ```python
        state, weight = torch.zeros(2, 8, 3), torch.randn(8, 4)
        for token in torch.randn(5, 2, 8):
            y = ckpd.ops.causal_conv1d_update(token, state, weight)  # (2, 8)
        ```
    """
    check_tensors({"x": x, "conv_state": conv_state, "weight": weight}, {"bias": bias})
    tokens = x[..., None] if x.ndim == 2 else x
    check_shape("x", tokens, batch=None, channels=None, length=None)
    width = check_filter(tokens, weight, bias, activation)
    batch = x.shape[0] if conv_state_indices is None else None
    check_shape("conv_state", conv_state, batch=batch, channels=x.shape[1], kept=None)
    if (kept := conv_state.shape[2]) < width - 1:
        raise ValueError(f"conv_state: a width of {width} needs the last {width - 1} inputs, but it keeps {kept}")
    check_integers("cache_seqlens", cache_seqlens, x.device, batch=x.shape[0])
    check_integers("conv_state_indices", conv_state_indices, x.device, batch=x.shape[0])
    check_writable("conv_state", conv_state)
    inputs = tokens, weight, bias, activation is not None
    plain = needs_reference(backend, conv_state, x, weight, bias) and x.numel()

    def step(state: Tensor) -> Tensor:
        if plain:
            return _reference(state, *inputs)
        return torch.ops.ckpd_fast.causal_conv1d_update.default(state, *inputs, backend)

    def step_ring(ring: Tensor) -> Tensor:
        assert cache_seqlens is not None
        places = (cache_seqlens[:, None, None] + torch.arange(kept, device=x.device)).expand(ring.shape)
        y = step(state := ring.clone().gather(2, places % kept))
        ring.scatter_(2, (places + tokens.shape[2]) % kept, state)
        return y

    y = on_rows("conv_state_indices", conv_state, conv_state_indices, step if cache_seqlens is None else step_ring)
    return y[..., 0] if x.ndim == 2 else y


def _step(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool, backend: str) -> Tensor:
    code = CONV_STEP.pick(backend, x, state, weight, *([] if bias is None else [bias]))
    return code(state, x, weight, bias, activate) if x.numel() else x.new_empty(x.shape)


# Defined directly: `custom_op`'s wrappers for a mutated argument take longer than the step itself.
torch.library.define(
    "ckpd_fast::causal_conv1d_update",
    "(Tensor(a!) state, Tensor x, Tensor weight, Tensor? bias, bool activate, str backend) -> Tensor",
)
torch.library.impl("ckpd_fast::causal_conv1d_update", "default", _step)
torch.library.register_fake("ckpd_fast::causal_conv1d_update", lambda state, x, *_: x.new_empty(x.shape))


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and the new state, against the reference in float64."""

    def op(state: Tensor, x: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Tensor:
        return causal_conv1d_update(x, state, weight, bias, "silu", backend=backend)

    return step_error(op, fixed_inputs((2, 40, 4), (2, 40, 2), (40, 4), (40,), dtype=dtype), device, backend)
