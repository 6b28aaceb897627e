"""Where our `torch.library` ops cannot go, and plain PyTorch has to run in their place."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ckpd_fast.ops.backends import REFERENCE


def _transformed() -> bool:
    """Inside a `torch.func` transform or forward-mode AD. An op's own backward pass serves neither."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_plain_pytorch(backend: str) -> bool:
    """An exported program has to run without this package, and transforms differentiate only what they can see."""
    # Not `is_exporting()`: torch 2.11 makes that true under `torch.compile` too, which would turn our kernels off.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        return True
    if _transformed() and backend not in ("auto", REFERENCE):
        raise ValueError(f'backend: {backend!r} has no forward-mode or torch.func derivative; use "auto"')
    return _transformed()


def is_eager(*tensors: Tensor) -> bool:
    """Whether nothing traces or intercepts this call, so that it may skip the dispatcher.

    Entering a Python op costs the host tens of microseconds, as long as a GPU takes for the whole of a small call.
    """
    return (
        not torch.compiler.is_compiling()
        and all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta for x in tensors)
        and not (torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing() or _transformed())
    )


def refuse_derivative(op: str, *tensors: Tensor) -> None:
    """For ops without one, where a transform would otherwise report zeros."""
    if _transformed() and any(
        torch._C._functorch.is_functorch_wrapped_tensor(x) or forward_ad.unpack_dual(x).tangent is not None
        for x in tensors
    ):
        raise ValueError(f"{op} is not differentiable; call it outside torch.func transforms and forward-mode AD")
