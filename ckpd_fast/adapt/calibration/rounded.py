"""YᵀX in int8, for a layer that computed Y in int8. The rounding in Y is far larger than what this adds."""

import torch
from torch import Tensor

from ckpd_fast import ops
from ckpd_fast.ops.covariance import accumulate_cross

# With fewer rows, packing takes longer than the product saves, and the roundings have not averaged out.
_LEAST_ROWS = 512


def ran_in_int8() -> bool:
    """Whether this thread's latest `int8_linear` took the fast kernel."""
    return ops.last_choices()["int8_linear"].backend == "native"


def accumulate_rounded(cross: Tensor, sumsq: Tensor, y: Tensor, x: Tensor, *, scale: Tensor | None) -> None:
    """As `accumulate_cross`. The means are taken out first, and their product is exact."""
    if x.numel() < _LEAST_ROWS * x.shape[-1]:
        accumulate_cross(cross, sumsq, y, x, scale=scale)
        return
    y, x = ((rows.float() if scale is None else rows * scale[:, None, None]).flatten(0, -2) for rows in (y, x))
    with torch.autocast("cpu", enabled=False):
        y, x = _transposed(y), _transposed(x)
        sumsq += torch.linalg.vector_norm(x, dim=1).square().sum()
        y_mean, x_mean = y.mean(1, keepdim=True), x.mean(1, keepdim=True)
        cross += _transposed(ops.int8_linear(x.sub_(x_mean), y.sub_(y_mean)))
        cross.addr_(y_mean[:, 0], x_mean[:, 0], alpha=x.shape[1])


def _transposed(matrix: Tensor) -> Tensor:
    """A dense copy of the transpose. A channel shuffle is one, and is vectorised where `contiguous` is not."""
    channels_last = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels_last, len(matrix)).reshape(-1, len(matrix))
