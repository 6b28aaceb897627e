"""Runs the causal convolution on a native library."""

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import abi, libraries


def forward(x: Tensor, taps: Tensor, activate: bool, sequences: Tensor | None) -> Tensor:
    return _run(x, taps, activate, None, sequences)[0]


def backward(x: Tensor, taps: Tensor, activate: bool, dout: Tensor, sequences: Tensor | None) -> tuple[Tensor, Tensor]:
    dx, parts = _run(x, taps, activate, dout, sequences)
    return dx, parts.sum(0)


def _run(
    x: Tensor, taps: Tensor, activate: bool, dout: Tensor | None, sequences: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, or with `dout` the gradient of x; and the partial sums of the taps' gradient."""
    library = libraries.library(x.device)
    dtype = x.dtype if x.dtype in library.dtypes else torch.float32
    batch, channels, length = x.shape
    call = abi.Conv(library.place(), batch, length, channels, abi.DTYPES.index(dtype), activate, dout is not None)
    library.call("ckpd_conv_plan", call)
    result = torch.empty_like(x, dtype=dtype)
    views = {"x": x.to(dtype)} | ({"out": result} if dout is None else {"dx": result, "dout": dout.to(dtype)})
    dtaps = taps.new_empty(0 if dout is None else call.parts, *taps.shape)
    dense = {"taps": taps.clone(memory_format=torch.contiguous_format), "dtaps": dtaps}
    library.attach(call, {name: view.mT[:, :, None] for name, view in views.items()}, dense)
    if sequences is not None:
        sequences = sequences.to(torch.int32).contiguous()
        call.sequences = sequences.data_ptr()
    library.call("ckpd_conv_run", call)
    return result, dtaps
