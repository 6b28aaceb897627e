"""The selective scan over sequences, with the arguments of mamba-ssm's `selective_scan_fn`."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import to_mamba
from ckpd_fast.ops.checks import check_shape, check_states, check_tensors
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.scan.inputs import ScanInputs
from ckpd_fast.ops.scan.op import SCAN, scan


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """Mamba's selective scan, differentiable in every tensor.

        Δ = softplus(delta + delta_bias),  h_t = exp(Δ_t A) h_{t−1} + Δ_t B_t u_t,  y_t = (C_t·h_t + D u_t) SiLU(z_t)

    Args:
        u, delta, z: (batch, channels, length), with any strides.
        A: (channels, states), real.
        B, C: each (batch, states, length), grouped (batch, groups, states, length), or fixed (channels, states).
        D, delta_bias: (channels,).
        delta_softplus: whether softplus is applied.
        initial_state: h before the first token, (batch, channels, states). Given one chunk's last state, the next
            chunk goes on as if they were one sequence, gradients included.
        backend: "auto", "native", "mamba" or "reference".

    Returns:
        y, with the shape and dtype of u; with `return_last_state`, the pair of y and h (batch, channels, states).
        Dtypes may be mixed. The state is float32, or float64 if any input is.

    Example:
        ```python
        u, delta = torch.randn(2, 2, 8, 100)  # batch 2, 8 channels, length 100
        B, C = torch.randn(2, 2, 16, 100)  # 16 states
        y = ckpd.ops.selective_scan(u, delta, -torch.rand(8, 16), B, C, delta_softplus=True)
        ```
    """
    optional = {"D": D, "z": z, "delta_bias": delta_bias, "initial_state": initial_state}
    check_tensors({"u": u, "delta": delta, "A": A, "B": B, "C": C}, optional)
    check_shape("u", u, batch=None, channels=None, length=None)
    batch, channels, length = u.shape
    check_shape("delta", delta, batch=batch, channels=channels, length=length)
    check_shape("z", z, batch=batch, channels=channels, length=length)
    check_shape("A", A, channels=channels, states=None)
    check_shape("D", D, channels=channels)
    check_shape("delta_bias", delta_bias, channels=channels)
    states = check_states(A)
    groups = math.lcm(_count_groups("B", B, u, states), _count_groups("C", C, u, states))
    check_shape("initial_state", initial_state, batch=batch, channels=channels, states=states)
    if backend == to_mamba.MAMBA:
        if initial_state is not None:
            raise ValueError("initial_state: mamba-ssm's kernel does not take one")
        return SCAN.pick(backend, u)(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)

    split = (groups, channels // groups)
    inputs = ScanInputs(
        u=u.mT.unflatten(2, split),
        delta=delta.mT.unflatten(2, split),
        A=A.unflatten(0, split),
        B=_by_group(B, split),
        C=_by_group(C, split),
        D=A.new_zeros(split) if D is None else D.unflatten(0, split),
        bias=A.new_zeros(split) if delta_bias is None else delta_bias.unflatten(0, split),
        z=None if z is None else z.mT.unflatten(2, split),
        softplus=bool(delta_softplus),
        height=0,
        first=None if initial_state is None else initial_state.unflatten(1, split),
    )
    out, state = scan(inputs, backend, keep_state=bool(return_last_state))
    if not length and inputs.first is not None and return_last_state:
        state = state + inputs.first
    y = out.flatten(2).mT
    return (y, state.flatten(1, 2)) if return_last_state else y


def _count_groups(name: str, weights: Tensor, u: Tensor, states: int) -> int:
    batch, channels, length = u.shape
    if weights.ndim == 2:
        check_shape(name, weights, channels=channels, states=states)
        return 1
    if weights.ndim != 4:
        check_shape(name, weights, batch=batch, states=states, length=length)
        return 1
    check_shape(name, weights, batch=batch, groups=None, states=states, length=length)
    groups = int(weights.shape[1])
    if groups == 0 or channels % groups:
        raise ValueError(f"{name}: {groups} groups do not divide {channels} channels")
    return groups


def _by_group(weights: Tensor, split: tuple[int, int]) -> Tensor:
    if weights.ndim == 2:
        return weights.unflatten(0, split)[None, None]
    if weights.ndim == 3:
        weights = weights[:, None]
    if weights.shape[1] != split[0]:
        weights = weights.repeat_interleave(split[0] // weights.shape[1], dim=1)
    return weights.permute(0, 3, 1, 2).unsqueeze(3)


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of a small forward and backward pass, against the reference in float64."""
    errors = []
    # CUDA has kernels for few states in rows that it can and cannot read in fours, and for many. It cuts long rows.
    for states, length in ((5, 19), (16, 36), (70, 19)):
        tokens, weights = (2, 40, length), (2, states, length)
        u, delta, B, C, z = fixed_inputs(tokens, tokens, weights, weights, tokens, dtype=dtype)
        A, D, bias = fixed_inputs((40, states), (40,), (40,))
        rest = B, C, D, z, bias
        op = partial(selective_scan, delta_softplus=True)
        errors.append(largest_error(op, [u, delta, -A.exp(), *rest], device, backend))
        if backend != to_mamba.MAMBA:
            (first,) = fixed_inputs((2, 40, states))
            errors.append(largest_error(_from_a_state, [first, u, delta, -A.exp(), *rest], device, backend))
    return max(errors)


def _from_a_state(first: Tensor, *x: Any, backend: str) -> Tensor:
    op = partial(selective_scan, delta_softplus=True, return_last_state=True, initial_state=first, backend=backend)
    return torch.cat(op(*x), 2)
