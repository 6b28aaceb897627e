"""One decoding step of the selective scan, with the arguments of mamba-ssm's `selective_state_update`."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.bridges import abi, libraries, to_steps
from ckpd_fast.ops.checks import check_integers, check_shape, check_states, check_tensors, check_writable
from ckpd_fast.ops.in_place import needs_reference, on_rows
from ckpd_fast.ops.probe import fixed_inputs, step_error

_HEADED = ("bgct", "bgc", "bgc", "gct", "bgt", "bgt", "gc", "bgc", "gc")
_PLAIN = tuple(axes.replace("g", "") for axes in _HEADED)


def _native(*arguments: Any) -> Tensor:
    *tensors, soft = arguments
    state, B = tensors[0], tensors[4]
    heads, groups = (state.shape[1], B.shape[1]) if state.ndim == 4 else (1, 1)
    sizes = state.shape[0], heads, *state.shape[-2:], heads // groups, soft
    return to_steps.run("ckpd_scan_step_run", abi.ScanStep, sizes, tensors, _HEADED if state.ndim == 4 else _PLAIN)


def _reference(*arguments: Any) -> Tensor:
    *tensors, soft = arguments
    wide = reduce(torch.promote_types, (t.dtype for t in tensors if t is not None), torch.float32)
    # A copy, since autograd must not see the state that it saved overwritten.
    before = tensors[0].to(wide, copy=True)
    widened: list[Any] = [t if t is None else t.to(wide) for t in tensors[1:]]
    x, dt, A, B, C, D, z, bias = widened
    if before.ndim == 4:
        B, C = (t.repeat_interleave(before.shape[1] // t.shape[1], dim=1) for t in (B, C))
    step = dt if bias is None else dt + bias
    step = softplus(step, threshold=40) if soft else step
    h = (step[..., None] * A).exp() * before + (step * x)[..., None] * B[..., None, :]
    y = (h * C[..., None, :]).sum(-1) + (0 if D is None else D * x)
    tensors[0].copy_(h)
    return (y if z is None else y * silu(z)).to(tensors[1].dtype).contiguous()


SCAN_STEP: Op[Any] = Op(
    "selective_state_update", {libraries.NATIVE: Backend(_native, libraries.refusal), REFERENCE: Backend(_reference)}
)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """In place, state = exp(Δ A) state + Δ B x, with Δ = softplus(dt + dt_bias). Returns (C·state + D x) SiLU(z).

    Args:
        state: (batch, channels, states). With a heads axis, (batch, heads, channels, states), every other tensor has
            one before its channels too, and B and C have one of groups that divide the heads.
        x, dt, z: (batch, channels). The result has the shape and dtype of x.
        A: (channels, states).
        B, C: (batch, states).
        D, dt_bias: (channels,).
        state_batch_indices: (batch,) distinct rows of a larger `state`. A negative one is skipped, and gives zeros.

    Example:
        ```python
        state, A = torch.zeros(2, 8, 16), -torch.rand(8, 16)
        x, dt, B, C = torch.randn(2, 8), torch.randn(2, 8), torch.randn(2, 16), torch.randn(2, 16)
        y = ckpd.ops.selective_state_update(state, x, dt, A, B, C, dt_softplus=True)  # (2, 8)
        ```
    """
    check_tensors({"x": x, "state": state, "dt": dt, "A": A, "B": B, "C": C}, {"D": D, "z": z, "dt_bias": dt_bias})
    heads = {"heads": state.shape[1]} if state.ndim == 4 else {}
    check_shape("state", state, batch=None, **heads, channels=None, states=None)
    axes, states = heads | {"channels": state.shape[-2]}, state.shape[-1]
    check_shape("x", x, batch=state.shape[0] if state_batch_indices is None else None, **axes)
    check_shape("dt", dt, batch=x.shape[0], **axes)
    check_shape("z", z, batch=x.shape[0], **axes)
    check_shape("A", A, **axes, states=states)
    check_shape("B", B, batch=x.shape[0], **({"groups": None} if heads else {}), states=check_states(A))
    check_shape("C", C, batch=x.shape[0], **({"groups": B.shape[1]} if heads else {}), states=states)
    check_shape("D", D, **axes)
    check_shape("dt_bias", dt_bias, **axes)
    check_integers("state_batch_indices", state_batch_indices, x.device, batch=x.shape[0])
    check_writable("state", state)
    if heads and (not B.shape[1] or state.shape[1] % B.shape[1]):
        raise ValueError(f"B: {B.shape[1]} groups do not divide {state.shape[1]} heads")
    inputs, soft = (x, dt, A, B, C, D, z, dt_bias), bool(dt_softplus)
    plain = needs_reference(backend, state, *inputs)

    def step(rows: Tensor) -> Tensor:
        if plain:
            return _reference(rows, *inputs, soft)
        return torch.ops.ckpd_fast.selective_state_update.default(rows, *inputs, soft, backend)

    return on_rows("state_batch_indices", state, state_batch_indices, step)


def _step(*arguments: Any) -> Tensor:
    *tensors, soft, backend = arguments
    code, x = SCAN_STEP.pick(backend, *(t for t in tensors if t is not None)), tensors[1]
    return code(*tensors, soft) if x.numel() else x.new_empty(x.shape)


# Defined directly: `custom_op`'s wrappers for a mutated argument take longer than the step itself.
torch.library.define(
    "ckpd_fast::selective_state_update",
    "(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? bias, "
    "bool softplus, str backend) -> Tensor",
)
torch.library.impl("ckpd_fast::selective_state_update", "default", _step)
torch.library.register_fake("ckpd_fast::selective_state_update", lambda state, x, *_: x.new_empty(x.shape))


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and the new state, against the reference in float64."""
    tokens, weights = (2, 4, 19), (2, 2, 21)
    state, x, dt, A, *rest = fixed_inputs(
        (*tokens, 21), tokens, tokens, (4, 19, 21), weights, weights, (4, 19), tokens, dtype=dtype
    )

    def op(*inputs: Tensor, backend: str) -> Tensor:
        return selective_state_update(*inputs, dt_softplus=True, backend=backend)  # type: ignore[arg-type,misc]

    return step_error(op, [state, x, dt, -A.exp(), *rest], device, backend)
