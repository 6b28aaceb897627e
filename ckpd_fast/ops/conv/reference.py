"""The causal convolution in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

WIDTH = 4


def _seen(sequences: Tensor | None, back: int, values: Tensor) -> Tensor:
    """`values`, with zeros at the tokens that do not count the input `back` steps earlier."""
    if sequences is None:
        return values
    earlier = pad(sequences, (back, 0), value=-1)[:, : sequences.shape[1]]
    return torch.where(((sequences >= 0) & (earlier == sequences))[:, None], values, 0)


def _windows(x: Tensor, sequences: Tensor | None) -> list[Tensor]:
    """The input that each tap multiplies."""
    earlier = pad(x, (WIDTH - 1, 0))
    return [_seen(sequences, WIDTH - 1 - k, earlier[..., k : k + x.shape[2]]) for k in range(WIDTH)]


def forward(x: Tensor, taps: Tensor, activate: bool, sequences: Tensor | None) -> Tensor:
    """`taps` is (5, channels): the weights, oldest first, then the bias."""
    if sequences is None:
        y = conv1d(pad(x.to(taps.dtype), (WIDTH - 1, 0)), taps[:-1].T[:, None], taps[-1], groups=x.shape[1])
    else:
        terms = torch.stack(_windows(x.to(taps.dtype), sequences)) * taps[:-1, None, :, None]
        y = _seen(sequences, 0, terms.sum(0) + taps[-1, :, None])
    return (silu(y) if activate else y).to(x.dtype)


def backward(x: Tensor, taps: Tensor, activate: bool, dout: Tensor, sequences: Tensor | None) -> tuple[Tensor, Tensor]:
    x, dsum = x.to(taps.dtype), _seen(sequences, 0, dout.to(taps.dtype))
    if activate:
        dsum = torch.ops.aten.silu_backward(dsum, forward(x, taps, False, sequences))
    later = [pad(_seen(sequences, back, dsum), (0, back))[..., back:] for back in reversed(range(WIDTH))]
    dx = (torch.stack(later) * taps[:-1, None, :, None]).sum(0)
    return dx, torch.stack([*((dsum * window).sum((0, 2)) for window in _windows(x, sequences)), dsum.sum((0, 2))])
