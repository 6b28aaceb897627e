"""Calls a native decoding step. Its work takes microseconds, so no view of a tensor is made on the way."""

import ctypes
from collections.abc import Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import abi, libraries


@cache
def _strides(axes: str) -> Any:
    """Picks the batch, token, group and channel strides. An absent axis is found at −1, where the caller puts 0."""
    return itemgetter(*map(axes.find, "btgc"))


def run(
    function: str,
    kind: type[ctypes.Structure],
    sizes: Sequence[int],
    tensors: Sequence[Tensor | None],
    axes: Sequence[str],
) -> Tensor:
    """`tensors` are the state, x and the other inputs, each with the letters of its axes. Returns the output."""
    state, x = tensors[:2]
    assert state is not None and x is not None
    library = libraries.library(x.device)
    taken: list[Any] = [t if t is None or t.dtype in library.dtypes else t.float() for t in tensors]
    out = torch.empty(x.shape, dtype=taken[1].dtype, device=x.device)
    views = [
        () if t is None else (t.data_ptr(), *_strides(letters)((*t.stride(), 0)), abi.DTYPES.index(t.dtype))
        for t, letters in zip((*taken, out), (*axes, axes[1]), strict=True)
    ]
    library.call(function, kind(library.place(), *sizes, *views))
    if taken[0] is not state:
        state.copy_(taken[0])
    # A graph that saved the state must learn that native code has overwritten it.
    torch.autograd.graph.increment_version(state)
    return out.to(x.dtype)
