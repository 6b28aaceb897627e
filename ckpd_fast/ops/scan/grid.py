"""The selective scan over a grid in four orders at once, as `ss2d` uses it."""

import torch
from torch import Tensor

from ckpd_fast.ops.checks import check_shape, check_states, check_tensors
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.scan.inputs import GRID_ORDERS, ScanInputs
from ckpd_fast.ops.scan.op import scan


def selective_scan_2d(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, delta_bias: Tensor, *, backend: str = "auto"
) -> Tensor:
    """The sum of four selective scans of a grid: by rows, by columns, by rows reversed and by columns reversed.

    Along each order: Δ = softplus(delta + delta_bias), h_t = exp(Δ_t A) h_{t−1} + Δ_t B_t u_t, y_t = C_t·h_t + D u_t.
    Every tensor is indexed by grid position, whatever the order, and may have any strides.

    Args:
        u: (batch, height, width, channels).
        delta: (batch, height, width, 4, channels).
        A: (4, channels, states).
        B, C: (batch, height, width, 4, states).
        D, delta_bias: (4, channels).
        backend: "auto", "native" or "reference".

    Returns:
        y, with the shape and dtype of u. Dtypes may be mixed; states and sums are float32 or wider.

    Example:
        ```python
        u, delta = torch.randn(2, 7, 7, 8), torch.randn(2, 7, 7, 4, 8)  # a 7×7 grid of 8 channels
        B, C = torch.randn(2, 2, 7, 7, 4, 16)  # 16 states
        A, D, bias = -torch.rand(4, 8, 16), torch.ones(4, 8), torch.zeros(4, 8)
        y = ckpd.ops.selective_scan_2d(u, delta, A, B, C, D, bias)  # (2, 7, 7, 8)
        ```
    """
    check_tensors({"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "delta_bias": delta_bias}, {})
    check_shape("u", u, batch=None, height=None, width=None, channels=None)
    batch, height, width, channels = u.shape
    grid = {"batch": batch, "height": height, "width": width, "orders": GRID_ORDERS}
    check_shape("delta", delta, **grid, channels=channels)
    check_shape("A", A, orders=GRID_ORDERS, channels=channels, states=None)
    check_shape("B", B, **grid, states=check_states(A))
    check_shape("C", C, **grid, states=A.shape[2])
    check_shape("D", D, orders=GRID_ORDERS, channels=channels)
    check_shape("delta_bias", delta_bias, orders=GRID_ORDERS, channels=channels)

    tokens, delta, B, C = (tensor.flatten(1, 2) for tensor in (u[:, :, :, None], delta, B, C))
    rows = height if height > 0 else 1  # a height of 0 would mean a sequence
    inputs = ScanInputs(tokens, delta, A, B.unsqueeze(3), C.unsqueeze(3), D, delta_bias, None, True, rows)
    return scan(inputs, backend)[0].reshape(u.shape)


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of a small forward and backward pass, against the reference in float64."""
    errors = []
    for states in (5, 70):  # CUDA has one kernel for few states and one for many
        weights = (2, 3, 7, 4, states)
        u, delta, B, C = fixed_inputs((2, 3, 7, 40), (2, 3, 7, 4, 40), weights, weights, dtype=dtype)
        A, D, bias = fixed_inputs((4, 40, states), (4, 40), (4, 40))
        errors.append(largest_error(selective_scan_2d, [u, delta, -A.exp(), B, C, D, bias], device, backend))
    return max(errors)
