"""The int8 layer's arithmetic in plain PyTorch. `csrc/cpu/int8/rounding.h` explains the limits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_PEAK, _SMALLEST_PEAK = 127, 1e-30
INPUT_NORM, WEIGHT_NORM = 238, 134
_FLAT_SHARE, _SAMPLED_ROWS = 0.9, 8


def gain_of(weight: Tensor, std: Tensor | None) -> Tensor:
    """What each input channel is multiplied by, while W's column is divided by it.

    The gain is √(norm of the column / spread of the channel), which shares a large channel's range between the two.
    """
    ratio = _floored(weight.square().sum(0).clamp(max=torch.finfo(weight.dtype).max).double(), 0.25)
    if std is not None:
        # A channel that was quiet during calibration may be used later, so it is hardly amplified.
        ratio = ratio / _floored(std.double().square(), 1.0)
    gain = ratio**0.25
    # Any gain is valid. A coarse one stays the same when another machine sums the columns in another order.
    return (gain / gain.max()).bfloat16().to(weight.dtype)


def basis_of(mean: Tensor, gain: Tensor) -> Tensor:
    """Two orthonormal rows (2, d_in) that span a constant and the mean, after the gain. The second may be zero.

    An input's part in this span is applied exactly, so neither its scale nor a shift changes the relative error. A
    mean of zeros leaves room for another direction: that in which each row of W has its own mean.
    """
    level, usual = F.normalize(gain.double(), dim=0), mean.detach().double() * gain
    usual = torch.where(mean.any(), usual, 1 / gain.double())
    rest = usual - (usual @ level) * level
    return torch.stack([level, torch.where(rest.norm() > 1e-6 * usual.norm(), rest / rest.norm(), 0)]).to(gain.dtype)


def group_size(x: Tensor) -> int:
    """How many rows `flat_rows` judges together: one image's or sequence's, if they are enough."""
    return x.shape[-2] if x.ndim > 2 and x.shape[-2] >= _SAMPLED_ROWS else x.numel() // x.shape[-1]


def flat_rows(rounded: Tensor, group: int) -> Tensor:
    """The rows of each group that is mostly one offset, which would drown what tells its rows apart."""
    count = min(group, _SAMPLED_ROWS)
    sample = rounded.unflatten(0, (-1, group))[:, torch.arange(count, device=rounded.device) * group // count].double()
    return (sample.sum(1).square().sum(1) > _FLAT_SHARE * count * sample.square().sum((1, 2))).repeat_interleave(group)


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
    keep: Tensor | None,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """The output and x Aᵀ, in the dtype of `x`. `transposed` says that this is a layer's backward pass."""

    def product(rows: Tensor) -> Tensor:
        exact = weight.to(x.dtype)
        gain = gain_of(exact, std)
        basis = gain.new_zeros(0, len(gain)) if mean is None else basis_of(mean, gain)
        coordinates = (rows * gain) @ basis.T
        inputs, input_scales = round_rows(rows * gain - coordinates @ basis, INPUT_NORM)
        shifts = (exact * gain.reciprocal()) @ basis.T
        weights, weight_scales = round_rows(exact * gain.reciprocal() - shifts @ basis, WEIGHT_NORM)
        y = (inputs @ weights.T) * weight_scales.T * input_scales + coordinates @ shifts.T
        if mean is None or len(rows) < 2:
            return y
        return torch.where(flat_rows(inputs * input_scales, group_size(x))[:, None], rows @ exact.T, y)

    return around(product, x, bias, b, a, keep, transposed)


def around(
    product: Callable[[Tensor], Tensor],
    x: Tensor,
    bias: Tensor | None,
    b: Tensor | None,
    a: Tensor | None,
    keep: Tensor | None,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """`product` of the rows of x, plus the bias and (x Aᵀ) Bᵀ; and x Aᵀ, (rows, r).

    `keep` masks the input of A, or if `transposed` the output of B.
    """
    rows = x.reshape(-1, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        y = product(rows) if bias is None else product(rows) + bias
        seen = rows if keep is None or transposed else rows * keep.reshape(rows.shape)
        low = rows.new_empty(len(rows), 0) if a is None else seen @ a.T
        if b is not None:
            y = y + (low @ b.T) * keep.reshape(y.shape) if keep is not None and transposed else y.addmm(low, b.T)
    # Not a view: autograd refuses in-place activations on a view made inside an op.
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[1])), low
