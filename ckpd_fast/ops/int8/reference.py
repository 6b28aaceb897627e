"""The int8 layer's arithmetic in plain PyTorch. `csrc/cpu/int8/rounding.h` explains the limits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_PEAK, _SMALLEST_PEAK = 127, 1e-30
INPUT_NORM, WEIGHT_NORM = 238, 134


def centre_and_gain(weight: Tensor, mean: Tensor | None, std: Tensor | None) -> tuple[Tensor, Tensor]:
    """What is taken from each input channel, and what the rest is multiplied by while W's column is divided by it.

    The gain is √(norm of the column / spread of the channel), which shares a large channel's range between the two.
    """
    ratio = _floored(weight.square().sum(0).clamp(max=torch.finfo(weight.dtype).max).double(), 0.25)
    if std is not None:
        # A channel that was quiet during calibration may be used later, so it is hardly amplified.
        ratio = ratio / _floored(std.double().square(), 1.0)
    gain = ratio**0.25
    centre = torch.zeros_like(gain) if mean is None else mean
    # Any gain is valid. A coarse one stays the same when another machine sums the columns in another order.
    return centre.to(weight.dtype).contiguous(), (gain / gain.max()).bfloat16().to(weight.dtype)


def _floored(squares: Tensor, share: float) -> Tensor:
    """Relative to a typical one, plus `share`. That is the median, which outliers do not move, unless it is zero."""
    median, mean = squares.median(), squares.mean()
    typical = torch.where(median > 1e-12 * mean, median, mean)
    return torch.where(typical == 0, 1.0, squares / typical + share)


def round_rows(rows: Tensor, norm: int) -> tuple[Tensor, Tensor]:
    """Integers as floats, and each row's scale. No group of 16 in a row has a norm above `norm` before rounding."""
    peak = rows.abs().amax(1, keepdim=True).clamp(min=_SMALLEST_PEAK)
    unit = rows * (_PEAK / peak)
    groups = F.pad(unit, (0, -rows.shape[1] % 32)).unflatten(1, (-1, 8, 2, 2))
    excess = (torch.linalg.vector_norm(groups, dim=(2, 4)).amax((1, 2)) / norm).clamp(min=1)
    if norm == WEIGHT_NORM:
        excess = excess.maximum(groups.sum(4).abs().amax((1, 2, 3)) / _PEAK)
    return (unit / excess[:, None]).round(), peak / _PEAK * excess[:, None]


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and x Aᵀ, in the dtype of `x`."""

    def product(rows: Tensor) -> Tensor:
        exact = weight.to(x.dtype)
        centre, gain = centre_and_gain(exact, mean, std)
        inputs, input_scales = round_rows((rows - centre) * gain, INPUT_NORM)
        weights, weight_scales = round_rows(exact * gain.reciprocal(), WEIGHT_NORM)
        return (inputs @ weights.T) * weight_scales.T * input_scales + exact @ centre

    return around(product, x, bias, b, a)


def around(
    product: Callable[[Tensor], Tensor], x: Tensor, bias: Tensor | None, b: Tensor | None, a: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`product` of the rows of x, plus the bias and (x Aᵀ) Bᵀ; and x Aᵀ, (rows, r)."""
    rows = x.reshape(-1, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        y = product(rows) if bias is None else product(rows) + bias
        low = rows.new_empty(len(rows), 0) if a is None else rows @ a.T
        y = y if b is None else y.addmm(low, b.T)
    # Not a view: autograd refuses in-place activations on a view made inside an op.
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[1])), low
