"""Runs the selective scan on a native library: allocates what its plan asks for and adds up its partial sums."""

import torch
from torch import Tensor

from ckpd_fast.ops.bridges import abi, libraries
from ckpd_fast.ops.scan.inputs import ScanInputs


def refusal(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Tensor) -> str | None:
    per_token = (*delta.shape[:3], 1, A.shape[2])
    if B.shape != per_token or C.shape != per_token:
        return "it takes a B and C that vary with the token, not fixed ones"
    return libraries.refusal(u, delta, A, B, C, *rest)


class _Pass:
    """One forward or backward call, with the tensors that it points at."""

    def __init__(self, x: ScanInputs, *, backward: bool) -> None:
        library = libraries.library(x.u.device)
        inputs = {"u": x.u, "delta": x.delta} | ({} if x.z is None else {"z": x.z})
        uniform = all(tensor.dtype == x.u.dtype for tensor in inputs.values())
        self.dtype = x.u.dtype if uniform and x.u.dtype in library.dtypes else torch.float32
        self.library = library
        self.call = abi.Scan(
            library.place(),
            *x.delta.shape,
            states=x.A.shape[2],
            height=x.height,
            dtype=abi.DTYPES.index(self.dtype),
            softplus=x.softplus,
            backward=backward,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        library.call("ckpd_scan_plan", self.call)
        self.views = {name: tensor.to(self.dtype) for name, tensor in inputs.items()}
        self.dense = {
            "A": self.pack(x.A.mT, state_axis=1),
            "B": self.pack(x.B, state_axis=4),
            "C": self.pack(x.C, state_axis=4),
            "D": self.pack(x.D),
            "bias": self.pack(x.bias),
            "workspace": x.u.new_empty(self.call.workspace_floats, dtype=torch.float32),
        }
        if x.first is not None:
            self.dense["first"] = self.pack(x.first.mT, state_axis=2)

    def pack(self, tensor: Tensor, state_axis: int | None = None) -> Tensor:
        """A dense float32 tensor, its states padded with zeros to the planned count."""
        shape = list(tensor.shape)
        if state_axis is not None and self.call.padded_states != self.call.states:
            shape[state_axis] = self.call.padded_states
            padded = tensor.new_zeros(shape, dtype=torch.float32)
            padded.narrow(state_axis, 0, self.call.states).copy_(tensor)
            return padded
        if tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.data_ptr() % 64 == 0:
            return tensor
        return tensor.new_empty(shape, dtype=torch.float32).copy_(tensor)

    def output(self, name: str, like: Tensor) -> Tensor:
        if self.call.accumulate:
            self.views[name] = torch.zeros_like(like, dtype=torch.float32)
        else:
            self.views[name] = torch.empty_like(like, dtype=self.dtype)
        return self.views[name]

    def zeros(self, name: str, count: int, like: str) -> Tensor:
        self.dense[name] = self.dense[like].new_zeros(count, *self.dense[like].shape)
        return self.dense[name]

    def run(self) -> None:
        self.library.attach(self.call, self.views, self.dense)
        self.library.call("ckpd_scan_run", self.call)


def forward(x: ScanInputs, keep_state: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the output before the gate, and the last state if it is wanted."""
    scan = _Pass(x, backward=False)
    out = scan.output("out", x.u)
    y = out if x.z is None else scan.output("y", x.u)
    state = scan.zeros("state", len(x.u), "A")[:, :, : scan.call.states].mT if keep_state else None
    scan.run()
    return out, y, state


def backward(x: ScanInputs, y: Tensor, dout: Tensor, dstate: Tensor | None) -> list[Tensor]:
    """The gradients of `x.tensors()`."""
    scan = _Pass(x, backward=True)
    scan.views["dout"] = dout.to(scan.dtype)
    du, ddelta, dz = scan.output("du", x.u), scan.output("ddelta", x.delta), []
    if x.z is not None:
        scan.views["y"] = y.to(scan.dtype)
        dz = [scan.output("dz", x.z)]
    if dstate is not None:
        scan.dense["state"] = scan.pack(dstate.mT, state_axis=2)
    by_batch, by_channel = scan.call.batch_parts, scan.call.channel_parts
    counts = {"A": by_batch, "B": by_channel, "C": by_channel, "D": by_batch, "bias": by_batch}
    partial = [scan.zeros(f"d{name}", count, name) for name, count in counts.items()]
    dfirst = [] if x.first is None else [scan.zeros("dfirst", len(x.u), "A")[:, :, : scan.call.states].mT]
    scan.run()
    dA, dB, dC, dD, dbias = (parts[0] if len(parts) == 1 else parts.sum(0) for parts in partial)
    states = scan.call.states
    return [du, ddelta, dA[:, :states].mT, dB[..., :states], dC[..., :states], dD, dbias, *dz, *dfirst]
