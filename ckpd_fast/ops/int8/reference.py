"""The int8 layer's arithmetic in plain PyTorch. `csrc/cpu/int8/rounding.h` explains the limits."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PEAK, _SMALLEST_PEAK = 127, 1e-30
INPUT_NORM, WEIGHT_NORM = 238, 134
# A channel that was quiet during calibration may be used later, so it is not amplified without limit.
_FLOOR = 0.01


def centre_and_gain(weight: Tensor, mean: Tensor | None, std: Tensor | None) -> tuple[Tensor, Tensor]:
    """What is taken from each input channel, and what the rest is multiplied by while W's column is divided by it.

    The gain is √(norm of the column / spread of the channel), which shares a large channel's range between the two.
    """

    def relative(sizes: Tensor) -> Tensor:
        squares = sizes.double().square()
        typical = squares.mean()
        return torch.where(typical == 0, 1.0, squares / typical + _FLOOR)

    ratio = relative(weight.square().sum(0).clamp(max=torch.finfo(weight.dtype).max).sqrt())
    gain = (ratio if std is None else ratio / relative(std)) ** 0.25
    centre = torch.zeros_like(gain) if mean is None else mean
    # Any gain is valid. A coarse one stays the same when another machine sums the columns in another order.
    return centre.to(weight.dtype).contiguous(), (gain / gain.max()).bfloat16().to(weight.dtype)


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
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and x Aᵀ, in the dtype of `rows`."""
    weight = weight.to(rows.dtype)
    centre, gain = centre_and_gain(weight, mean, std)
    x, x_scales = round_rows((rows - centre) * gain, INPUT_NORM)
    w, w_scales = round_rows(weight * gain.reciprocal(), WEIGHT_NORM)
    return add_terms((x @ w.T) * w_scales.T * x_scales + weight @ centre, rows, bias, b, a)


def add_terms(
    y: Tensor, rows: Tensor, bias: Tensor | None, b: Tensor | None, a: Tensor | None
) -> tuple[Tensor, Tensor]:
    """y + bias + (x Aᵀ) Bᵀ, and x Aᵀ."""
    y = y if bias is None else y + bias
    if b is None or a is None:
        return y, rows.new_empty(len(rows), 0)
    low = rows @ a.T
    return y.addmm(low, b.T), low
