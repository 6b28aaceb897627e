"""What the two decoding steps share: states that are rows of a larger pool, and when their kernels can run."""

from collections.abc import Callable

import torch
from torch import Tensor

from ckpd_fast.ops.backends import REFERENCE
from ckpd_fast.ops.tracing import needs_plain_pytorch


def needs_reference(backend: str, *tensors: Tensor | None) -> bool:
    """The kernels have no backward pass, so a step that autograd records runs in plain PyTorch."""
    recorded = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    if recorded and backend not in ("auto", REFERENCE):
        raise ValueError(f'backend: {backend!r} has no derivative of a decoding step; use "auto" or torch.no_grad()')
    return recorded or needs_plain_pytorch(backend)


def on_rows(name: str, pool: Tensor, rows: Tensor | None, step: Callable[[Tensor], Tensor]) -> Tensor:
    """`step(pool[rows])`, with the states written back. A negative row is an empty slot, whose output is zero."""
    if rows is None:
        return step(pool)
    if not torch.compiler.is_compiling() and len(rows) and rows.max() >= len(pool):
        raise ValueError(f"{name}: has the row {int(rows.max())}, but the state has {len(pool)} rows")
    live, states = rows >= 0, pool[rows.clamp(min=0)]
    out = step(states)
    pool[rows[live]] = states[live]
    return out.masked_fill(~live.view(-1, *[1] * (out.ndim - 1)), 0)
