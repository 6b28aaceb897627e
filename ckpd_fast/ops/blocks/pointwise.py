"""Activations with their gate, the RMS norm and dropout's mask, each in one pass over memory.

A compiler fuses these itself, so under `torch.compile` they are plain PyTorch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.blocks import native
from ckpd_fast.ops.bridges.libraries import NATIVE
from ckpd_fast.ops.probe import fixed_inputs, largest_error
from ckpd_fast.ops.tracing import is_eager

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}
"""In the order of their numbers in `csrc/cpu/blocks/blocks.h`."""
_KINDS = list(ACTIVATIONS)


class _Kernel(torch.autograd.Function):
    """A kernel of two tensors and an option. It keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, reference: Any, x: Tensor, other: Tensor | None, option: Any) -> Tensor:
        ctx.save_for_backward(x, other)
        ctx.kernel, ctx.reference, ctx.option = kernel, reference, option
        return kernel(x, other, option)[0]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[2:4]
        if torch.is_grad_enabled() or not is_eager(dout):
            gradients = differentiable_gradients(lambda *t: ctx.reference(*t, ctx.option), inputs, needed, dout)
        else:
            gradients = ctx.kernel(
                *(None if t is None else t.contiguous() for t in inputs), ctx.option, dout.contiguous()
            )
        return None, None, *gradients, None


def differentiable_gradients(
    reference: Callable[..., Tensor], inputs: tuple[Any, ...], needed: tuple[bool, ...], dout: Tensor
) -> list[Tensor | None]:
    """A backward pass in plain PyTorch, for when it will be differentiated itself."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, since one tensor may be several of the inputs.
        views = [x.view_as(x) if wanted else x for x, wanted in zip(inputs, needed, strict=True)]
        leaves = [x for x, wanted in zip(views, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(reference(*views), leaves, dout, create_graph=again))
    return [next(found) if wanted else None for wanted in needed]


def _refusal(*tensors: Tensor) -> str | None:
    if not all(x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided for x in tensors):
        return "it takes float32 on a CPU only"
    if not all(not x.is_nested and x.is_contiguous() and x.numel() for x in tensors):
        return "it takes contiguous tensors only"
    return native.absence()


def _activation(x: Tensor, other: Tensor | None, kind: int) -> Tensor:
    y = ACTIVATIONS[_KINDS[kind]](x)
    return y if other is None else y * other


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def _norm_refusal(x: Tensor, weight: Tensor) -> str | None:
    return "the weight needs a gradient" if weight.requires_grad and torch.is_grad_enabled() else _refusal(x, weight)


def _op(name: str, kernel: Any, reference: Any, refusal: Any) -> Op[Any]:
    fast = Backend(partial(_Kernel.apply, kernel, reference), refusal, ("cpu",))
    return Op(name, {NATIVE: fast, REFERENCE: Backend(reference)})


ACTIVATION = _op("activation", native.activation, _activation, _refusal)
RMS_NORM = _op("rms_norm", native.rms_norm, _rms_norm, _norm_refusal)


def activation(x: Tensor, other: Tensor | None = None, *, kind: str, backend: str = "auto") -> Tensor:
    """f(x) · other, where `kind` names f in `ACTIVATIONS`."""
    tensors = (x,) if other is None else (x, other)
    plain = not is_eager(*tensors) or x.is_nested or x.shape != tensors[-1].shape
    return (_activation if plain else ACTIVATION.pick(backend, *tensors))(x, other, _KINDS.index(kind))


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str = "auto") -> Tensor:
    """weight · x / √(mean(x²) + eps), for x (..., d) and weight (d,)."""
    plain = not is_eager(x, weight) or x.shape[-1:] != weight.shape
    return (_rms_norm if plain else RMS_NORM.pick(backend, x, weight))(x, weight, eps)


def dropout_mask(like: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
    """Booleans on the device of `like`, each false with the probability `p`.

    PyTorch's CPU generator takes longer to draw a layer's mask than the layer takes in int8, so it draws only a seed.
    """
    if not (like.is_cpu and is_eager(like)) or native.absence():
        return torch.rand(shape, dtype=torch.float32, device=like.device) >= p
    return native.mask(shape, 1 - p, int(torch.randint(2**63 - 1, (), device="cpu")))


def probe_activation(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The largest relative error of the output and gradients against float64, on small fixed inputs."""
    inputs = fixed_inputs((7, 111), (7, 111), dtype=dtype)
    return max(largest_error(partial(activation, kind=kind), inputs, device, backend) for kind in ACTIVATIONS)


def probe_rms_norm(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    x, weight = fixed_inputs((7, 111), (111,), dtype=dtype)
    return largest_error(lambda x, backend: rms_norm(x, weight.to(x), 1e-5, backend=backend), [x], device, backend)
