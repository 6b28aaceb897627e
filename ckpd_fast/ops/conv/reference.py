"""The causal convolution in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

WIDTH = 4


def forward(x: Tensor, taps: Tensor, activate: bool) -> Tensor:
    """`taps` is (5, channels): the weights, oldest first, then the bias."""
    y = conv1d(pad(x.to(taps.dtype), (WIDTH - 1, 0)), taps[:-1].T[:, None], taps[-1], groups=x.shape[1])
    return (silu(y) if activate else y).to(x.dtype)


def backward(x: Tensor, taps: Tensor, activate: bool, dout: Tensor) -> tuple[Tensor, Tensor]:
    x, dsum, length = x.to(taps.dtype), dout.to(taps.dtype), x.shape[2]
    if activate:
        dsum = torch.ops.aten.silu_backward(dsum, forward(x, taps, False))
    earlier, later = pad(x, (WIDTH - 1, 0)), pad(dsum, (0, WIDTH - 1))
    dx = torch.stack([taps[WIDTH - 1 - k, :, None] * later[..., k : k + length] for k in range(WIDTH)]).sum(0)
    dweights = [(dsum * earlier[..., k : k + length]).sum((0, 2)) for k in range(WIDTH)]
    return dx, torch.stack([*dweights, dsum.sum((0, 2))])
