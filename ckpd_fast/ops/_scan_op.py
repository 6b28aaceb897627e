"""The `torch.library` op behind `selective_scan` and `selective_scan_2d`, with its backward pass."""

from typing import Any

import torch
from torch import Tensor

from ckpd_fast.ops import _backends, _mamba, _native, _scan_native, _scan_reference
from ckpd_fast.ops._scan_inputs import ScanInputs

_INPUTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, Tensor bias, Tensor? z, "
    "bool softplus, SymInt height"
)


def scan(x: ScanInputs, backend: str, *, keep_state: bool = False) -> tuple[Tensor, Tensor]:
    """The output, shaped and typed as `x.u`, and the last state (empty unless it is kept)."""
    if torch.compiler.is_exporting():  # an exported program has to run without this package
        out, _, state = _scan_reference.forward(x)
        return out.to(x.u.dtype), state
    out, _, state = scan_forward(*x, keep_state, backend)
    return out, state


def _runs_native(x: ScanInputs, backend: str) -> bool:
    candidates: dict[str, _backends.Refusal] = {_native.NATIVE: lambda: _scan_native.refusal(x)}
    if not x.height:
        candidates[_mamba.MAMBA] = _mamba.only_on_request
    op = "selective_scan_2d" if x.height else "selective_scan"
    return _backends.choose(op, backend, x.u.device, candidates) == _native.NATIVE


def _empty_outputs(*args: Any, device: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
    *fields, keep_state, _ = args
    x = ScanInputs(*fields)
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
    return [torch.empty_like(u, device=device), torch.empty_like(delta, device=device), *dense, *dz]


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
    schema=f"({_INPUTS}, bool keep_state, str backend) -> (Tensor, Tensor, Tensor)",
)
def scan_forward(*args: Any) -> tuple[Tensor, ...]:
    """Returns the output, the output before the gate (empty without z), and the last state."""
    *fields, keep_state, backend = args
    x = ScanInputs(*fields)
    native = _runs_native(x, backend)
    results: tuple[Tensor | None, ...]
    if not x.u.numel():
        results = (None, None, None)
    elif native:
        results = _scan_native.forward(_native.library(x.u.device), x, keep_state)
    else:
        results = _scan_reference.forward(x)
    layouts = _empty_outputs(*args, device="meta")
    return tuple(_conform(result, layout, x.u.device) for result, layout in zip(results, layouts, strict=True))


@torch.library.custom_op(
    "ckpd_fast::selective_scan_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor y, Tensor dout, Tensor? dstate, str backend) -> Tensor[]",
)
def scan_backward(*args: Any) -> list[Tensor]:
    """Returns the gradients of the input tensors that are present."""
    *fields, y, dout, dstate, backend = args
    x = ScanInputs(*fields)
    layouts = _empty_gradients(*args, device="meta")
    if not x.u.numel():
        return [_conform(None, layout, x.u.device) for layout in layouts]
    if _runs_native(x, backend):
        results = _scan_native.backward(_native.library(x.u.device), x, y, dout, dstate)
    else:
        results = _scan_reference.backward(x, y, dout, dstate)
    return [_conform(result, layout, x.u.device) for result, layout in zip(results, layouts, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.softplus, ctx.height, ctx.keep_state, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, _: Tensor | None, dstate: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, y = ctx.saved_tensors
    dout = torch.zeros_like(tensors[0]) if dout is None else dout
    dstate = dstate if ctx.keep_state else None
    gradients = scan_backward(*tensors, ctx.softplus, ctx.height, y, dout, dstate, ctx.backend)
    return (*gradients, *[None] * (len(ScanInputs._fields) + 2 - len(gradients)))


scan_forward.register_fake(_empty_outputs)
scan_backward.register_fake(_empty_gradients)
scan_forward.register_autograd(_differentiate, setup_context=_save)
