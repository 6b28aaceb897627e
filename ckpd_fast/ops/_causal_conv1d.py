"""The causal depthwise convolution, with the arguments of causal-conv1d's `causal_conv1d_fn`."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

from ckpd_fast.ops._scan_probe import fixed_inputs, largest_error

BACKENDS: tuple[str, ...] = ()


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None, backend: str = "auto"
) -> Tensor:
    """y_t = activation(bias + Σ_k weight_k x_{t − width + 1 + k}) for x (batch, channels, length)."""
    y = conv1d(pad(x.to(weight.dtype), (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return (silu(y) if activation else y).to(x.dtype)


def probe(device: torch.device, backend: str) -> float:
    """The largest relative error of a small forward and backward pass, against the reference in float64."""
    return largest_error(causal_conv1d, fixed_inputs((2, 40, 19), (40, 4), (40,)), device, backend)
