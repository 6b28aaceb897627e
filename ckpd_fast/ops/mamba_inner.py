"""The inside of a Mamba block, with the arguments of mamba-ssm's `mamba_inner_fn`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from ckpd_fast.ops.checks import check_shape, check_tensors
from ckpd_fast.ops.conv import causal_conv1d
from ckpd_fast.ops.scan import selective_scan


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
    *,
    backend: str = "auto",
) -> Tensor:
    """The convolution with SiLU, the projections to Δ, B and C, the gated scan and the output projection.

    Args:
        xz: (batch, 2 channels, length): x, then the gate. The result is (batch, length, width).
        conv1d_weight: (channels, 1, taps).
        x_proj_weight: (rank + 2 states, channels), the rows for Δ, B and C. A given B or C needs none.
        delta_proj_weight, out_proj_weight: (channels, rank) and (width, channels).
        A, B, C, D, delta_bias, delta_softplus: As for `selective_scan`.
        checkpoint_lvl: 0 or 1, with the same effect: the scan keeps no states at either. To drop the other activations
            too, wrap the call in `torch.utils.checkpoint`.
        b_rms_weight, c_rms_weight, dt_rms_weight: The weights of RMS norms on B, C and Δ, where there are any.

    Example:
        ```python
        xz, taps = torch.randn(2, 16, 100), torch.randn(8, 1, 4)  # 8 channels, length 100
        x_proj, delta_proj, out_proj = torch.randn(1 + 2 * 16, 8), torch.randn(8, 1), torch.randn(4, 8)
        y = ckpd.ops.mamba_inner_fn(xz, taps, None, x_proj, delta_proj, out_proj, None, -torch.rand(8, 16))
        ```
    """
    weights = {
        "x_proj_weight": x_proj_weight,
        "delta_proj_weight": delta_proj_weight,
        "out_proj_weight": out_proj_weight,
    }
    by_state = {"B_proj_bias": B_proj_bias, "C_proj_bias": C_proj_bias}
    by_state |= {"b_rms_weight": b_rms_weight, "c_rms_weight": c_rms_weight}
    others = {"out_proj_bias": out_proj_bias, "dt_rms_weight": dt_rms_weight, "B": B, "C": C}
    check_tensors({"xz": xz, "conv1d_weight": conv1d_weight, "A": A} | weights, by_state | others)
    check_shape("A", A, channels=None, states=None)
    channels, states = A.shape
    check_shape("xz", xz, batch=None, x_and_z=2 * channels, length=None)
    check_shape("conv1d_weight", conv1d_weight, channels=channels, one=1, taps=None)
    check_shape("delta_proj_weight", delta_proj_weight, channels=channels, rank=None)
    check_shape("x_proj_weight", x_proj_weight, rows=None, channels=channels)
    check_shape("out_proj_weight", out_proj_weight, width=None, channels=channels)
    check_shape("out_proj_bias", out_proj_bias, width=out_proj_weight.shape[0])
    check_shape("dt_rms_weight", dt_rms_weight, channels=channels)
    for name, tensor in by_state.items():
        check_shape(name, tensor, states=states)
    rank = delta_proj_weight.shape[1]
    if x_proj_weight.shape[0] < (rows := rank + states * ((B is None) + (C is None))):
        raise ValueError(f"x_proj_weight: expected {rows} rows, for Δ, B and C, got {x_proj_weight.shape[0]}")
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"checkpoint_lvl: expected 0 or 1, got {checkpoint_lvl!r}")

    finish = partial(_finish, eps=b_c_dt_rms_eps)
    x, z = xz.chunk(2, dim=1)
    x = causal_conv1d(x, conv1d_weight[:, 0], conv1d_bias, activation="silu", backend=backend)
    projected = linear(x.mT, x_proj_weight)
    delta = finish(linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    B = finish(projected[..., rank : rank + states], B_proj_bias, b_rms_weight) if B is None else B
    C = finish(projected[..., -states:], C_proj_bias, c_rms_weight) if C is None else C
    y = selective_scan(x, delta, A, B, C, D, z, delta_bias, delta_softplus, backend=backend)
    return linear(y.mT, out_proj_weight, None if out_proj_bias is None else out_proj_bias.to(out_proj_weight.dtype))


def _finish(tokens: Tensor, bias: Tensor | None, norm: Tensor | None, eps: float) -> Tensor:
    """From (batch, length, n) to the scan's (batch, n, length)."""
    tokens = tokens if bias is None else tokens + bias.to(tokens.dtype)
    if norm is not None:
        wide = torch.promote_types(tokens.dtype, torch.float32)
        tokens = rms_norm(tokens.to(wide), norm.shape, norm.to(wide), eps).to(tokens.dtype)
    return tokens.mT
