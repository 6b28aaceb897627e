"""The selective scan in plain PyTorch: a loop over time, in float32 or wider."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ckpd_fast.ops.scan.inputs import GRID_ORDERS, ScanInputs


class _Recurrence:
    """The inputs in visiting order, time first, with a trailing state axis."""

    def __init__(self, x: ScanInputs) -> None:
        self.dtype = reduce(torch.promote_types, (tensor.dtype for tensor in x.tensors()), torch.float32)
        self.shape = x.delta.shape
        self.tokens = _grid_tokens(x.height, self.shape[1], x.u.device) if x.height else None
        self.logit = self.by_step(x.delta[..., None]) + x.bias[..., None]
        self.step = softplus(self.logit, threshold=40) if x.softplus else self.logit
        self.u, self.B, self.C = self.by_step(x.u[..., None]), self.by_step(x.B), self.by_step(x.C)
        self.drive = self.step * self.u
        self.A = x.A.to(self.dtype)
        self.start = self.A.new_zeros(x.state_shape()) if x.first is None else x.first.to(self.dtype)

    def by_step(self, tensor: Tensor) -> Tensor:
        """(batch, token, group, ...), or what broadcasts to it, as (step, batch, group, ...)."""
        tensor = tensor.to(self.dtype).expand(*self.shape[:3], -1, -1).transpose(0, 1)
        return tensor if self.tokens is None else tensor.gather(0, self.tokens.expand_as(tensor))

    def by_token(self, tensor: Tensor) -> Tensor:
        """The inverse of `by_step`."""
        if self.tokens is not None:
            tensor = torch.zeros_like(tensor).scatter(0, self.tokens.expand_as(tensor), tensor)
        return tensor.transpose(0, 1)

    def decay(self, t: int) -> Tensor:
        return torch.exp(self.step[t] * self.A)

    def advance(self, h: Tensor, t: int) -> Tensor:
        return self.decay(t) * h + self.drive[t] * self.B[t]

    def run(self) -> tuple[Tensor, Tensor]:
        """The last state, and C·h at every step."""
        A = self.A.clone()  # an exported loop cannot read a tensor that is neither an input nor a parameter

        def take(h: Tensor, token: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            step, drive, B, C = token
            h = torch.exp(step * A) * h + drive * B
            return h, (h * C).sum(-1, keepdim=True)

        tokens = self.step, self.drive, self.B, self.C
        if isinstance(self.shape[1], torch.SymInt):
            # A Python loop would fix an exported program's length at that of its example.
            from torch._higher_order_ops.scan import scan

            return scan(take, self.start.contiguous(), tuple(part.contiguous() for part in tokens))
        h, outputs = self.start, []
        for token in zip(*tokens, strict=True):
            h, output = take(h, token)
            outputs.append(output)
        return h, torch.stack(outputs)


def _grid_tokens(height: int, length: int, device: torch.device) -> Tensor:
    rows = torch.arange(length, device=device)
    columns = rows.view(height, -1).T.flatten()
    return torch.stack([rows, columns, rows.flip(0), columns.flip(0)], 1).view(length, 1, GRID_ORDERS, 1, 1)


def forward(x: ScanInputs, keep_state: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the output before the gate, and the last state, which costs nothing to keep here."""
    scan = _Recurrence(x)
    h, outputs = scan.run()
    y = scan.by_token(outputs + x.D[..., None] * scan.u)[..., 0]
    if x.height:
        y = y.sum(2, keepdim=True)
    return y if x.z is None else y * silu(x.z.to(scan.dtype)), y, h


def backward(x: ScanInputs, y: Tensor, dout: Tensor, dstate: Tensor | None) -> list[Tensor]:
    """The gradients of `x.tensors()`. States are recomputed from √length checkpoints."""
    scan = _Recurrence(x)
    dout, dz = dout.to(scan.dtype), []
    if x.z is not None:
        z = x.z.to(scan.dtype)
        gate = torch.sigmoid(z)
        dout, dz = dout * z * gate, [dout * y * gate * (1 + z * (1 - gate))]
    dy = scan.by_step(dout[..., None])

    length = scan.shape[1]
    span = math.isqrt(length)
    checkpoints = [scan.start]
    for first in range(0, length - span, span):
        checkpoints.append(reduce(scan.advance, range(first, first + span), checkpoints[-1]))

    g = torch.zeros_like(scan.start) if dstate is None else dstate.to(scan.dtype)
    dA, dstep, ddrive = torch.zeros_like(scan.A), torch.empty_like(scan.step), torch.empty_like(scan.step)
    dB, dC = (scan.A.new_zeros(tensor.transpose(0, 1).shape) for tensor in (x.B, x.C))
    for first in reversed(range(0, length, span)):
        steps, h = range(first, min(first + span, length)), [checkpoints.pop()]
        for t in steps:
            h.append(scan.advance(h[-1], t))
        for t in reversed(steps):
            g = g + dy[t] * scan.C[t]
            # A fixed B or C has one row, which every step adds to.
            dB[t % len(dB)] += (g * scan.drive[t]).sum_to_size(dB.shape[1:])
            dC[t % len(dC)] += (dy[t] * h.pop()).sum_to_size(dC.shape[1:])
            ddrive[t] = (g * scan.B[t]).sum(-1, keepdim=True)
            g = g * scan.decay(t)
            dlog_decay = g * h[-1]
            dA += (dlog_decay * scan.step[t]).sum(0)
            dstep[t] = (dlog_decay * scan.A).sum(-1, keepdim=True)

    dstep += ddrive * scan.u
    ddelta = scan.by_token(dstep * torch.sigmoid(scan.logit) if x.softplus else dstep)[..., 0]
    du = scan.by_token(ddrive * scan.step + dy * x.D[..., None])[..., 0].sum_to_size(x.u.shape)
    dD = (dy * scan.u).sum((0, 1, 4))
    dfirst = [] if x.first is None else [g]
    return [du, ddelta, dA, scan.by_token(dB), scan.by_token(dC), dD, ddelta.sum((0, 1)), *dz, *dfirst]
