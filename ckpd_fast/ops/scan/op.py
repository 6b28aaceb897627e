"""The `torch.library` op behind `selective_scan` and `selective_scan_2d`, with its backward pass."""

from typing import Any

import torch
from torch import Tensor

from ckpd_fast.ops.backends import REFERENCE, Backend, Op, for_backward
from ckpd_fast.ops.bridges import libraries, to_mamba
from ckpd_fast.ops.scan import native, reference
from ckpd_fast.ops.scan.inputs import ScanInputs
from ckpd_fast.ops.tracing import needs_plain_pytorch

_NATIVE, _PLAIN = Backend[Any](native, native.refusal), Backend[Any](reference)
_MAMBA = to_mamba.backend(
    "mamba_ssm.ops.selective_scan_interface",
    "selective_scan_fn",
    "selective_scan_cuda",
    "reinstall mamba-ssm with MAMBA_KEEP_CUDA_BUILD=TRUE",
)
SCAN = Op("selective_scan", {libraries.NATIVE: _NATIVE, to_mamba.MAMBA: _MAMBA, REFERENCE: _PLAIN})
GRID_SCAN = Op("selective_scan_2d", {libraries.NATIVE: _NATIVE, REFERENCE: _PLAIN})

_INPUTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, Tensor bias, Tensor? z, "
    "bool softplus, SymInt height"
)
_LEADING = ScanInputs._fields.index("first")


def _parse(args: tuple[Any, ...], own: int) -> tuple[ScanInputs, tuple[Any, ...]]:
    """The inputs, and the op's `own` further arguments. The optional first state comes last in both schemas."""
    return ScanInputs(*args[:_LEADING], *args[_LEADING + own :]), args[_LEADING : _LEADING + own]


def scan(x: ScanInputs, backend: str, *, keep_state: bool = False) -> tuple[Tensor, Tensor]:
    """The output, shaped and typed as `x.u`, and the last state (empty unless it is kept)."""
    if needs_plain_pytorch(backend):
        out, _, state = reference.forward(x, keep_state)
        return out.to(x.u.dtype), state
    out, _, state = scan_forward(*x[:_LEADING], keep_state, backend, x.first)
    return out, state


def _code(x: ScanInputs, backend: str) -> Any:
    return (GRID_SCAN if x.height else SCAN).pick(backend, *x.tensors())


def _empty_outputs(*args: Any, device: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
    x, (keep_state, _) = _parse(args, 2)
    wide = any(tensor.dtype == torch.float64 for tensor in x.tensors())
    return (
        torch.empty_like(x.u, device=device),
        x.u.new_empty(0, device=device) if x.z is None else torch.empty_like(x.u, device=device),
        x.u.new_empty(
            x.state_shape() if keep_state else 0, dtype=torch.float64 if wide else torch.float32, device=device
        ),
    )


def _empty_gradients(*args: Any, device: str | None = None) -> list[Tensor]:
    u, delta, *parameters, z = args[:8]
    dense = (tensor.new_empty(tensor.shape, device=device) for tensor in parameters)
    dz = [] if z is None else [torch.empty_like(z, device=device)]
    first = _parse(args, 4)[0].first
    dfirst = [] if first is None else [first.new_empty(first.shape, device=device)]
    return [torch.empty_like(u, device=device), torch.empty_like(delta, device=device), *dense, *dz, *dfirst]


def _conform(result: Tensor | None, layout: Tensor, device: torch.device) -> Tensor:
    """A result with the dtype and strides that `torch.compile` was promised. Unwanted results are empty."""
    if result is not None and (result.shape, result.dtype, result.stride(), result.storage_offset()) == (
        layout.shape,
        layout.dtype,
        layout.stride(),
        0,
    ):
        return result
    conformed = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device)
    return conformed.zero_() if result is None or not layout.numel() else conformed.copy_(result)


@torch.library.custom_op(
    "ckpd_fast::selective_scan",
    mutates_args=(),
    schema=f"({_INPUTS}, bool keep_state, str backend, Tensor? first=None) -> (Tensor, Tensor, Tensor)",
)
def scan_forward(*args: Any) -> tuple[Tensor, ...]:
    """Returns the output, the output before the gate (empty without z), and the last state."""
    x, (keep_state, backend) = _parse(args, 2)
    code = _code(x, backend)
    results = code.forward(x, keep_state) if x.u.numel() else (None, None, None)
    layouts = _empty_outputs(*args, device="meta")
    return tuple(_conform(result, layout, x.u.device) for result, layout in zip(results, layouts, strict=True))


@torch.library.custom_op(
    "ckpd_fast::selective_scan_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor y, Tensor dout, Tensor? dstate, str backend, Tensor? first=None) -> Tensor[]",
)
def scan_backward(*args: Any) -> list[Tensor]:
    """Returns the gradients of the input tensors that are present."""
    x, (y, dout, dstate, backend) = _parse(args, 4)
    layouts = _empty_gradients(*args, device="meta")
    if not x.u.numel():
        return [_conform(None, layout, x.u.device) for layout in layouts]
    results = _code(x, backend).backward(x, y, dout, dstate)
    return [_conform(result, layout, x.u.device) for result, layout in zip(results, layouts, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.softplus, ctx.height, ctx.keep_state, backend, first = inputs
    ctx.backend = for_backward(backend)
    ctx.save_for_backward(*tensors, first, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, _: Tensor | None, dstate: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, first, y = ctx.saved_tensors
    dout = torch.zeros_like(tensors[0]) if dout is None else dout
    dstate = dstate if ctx.keep_state else None
    gradients = scan_backward(*tensors, ctx.softplus, ctx.height, y, dout, dstate, ctx.backend, first)
    dfirst = [] if first is None else [gradients.pop()]
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients) - len(dfirst)), *dfirst)


scan_forward.register_fake(_empty_outputs)
scan_backward.register_fake(_empty_gradients)
scan_forward.register_autograd(_differentiate, setup_context=_save)
