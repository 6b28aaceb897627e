"""Modules that one of our kernels replaces whole: activations, gated MLPs, RMS norms and dropout.

A class's name only makes it a candidate. What it computes is found by calling it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.ops.blocks import ACTIVATIONS, activation, dropout_mask, rms_norm
from ckpd_fast.ops.tracing import is_eager
from ckpd_fast.patching import forwards

_GATED = frozenset({"gate_proj", "up_proj", "down_proj", "act_fn"})
_EPSILONS = "variance_epsilon", "eps"


def recognise(module: nn.Module) -> tuple[str, Callable[..., Any]] | None:
    """What the module is, and the replacement of its `forward`."""
    name = type(module).__name__.lower()
    if type(module) is nn.Dropout:
        return ("dropout", _dropout) if module.p else None
    # PyTorch's own SiLU is as fast as ours, unless the gate is fused into it.
    if "gelu" in name and (kind := _activation_kind(module)):
        return "GELU", partial(_activation, kind)
    if ("rmsnorm" in name or name.endswith("t5layernorm")) and (form := _norm_form(module)):
        return "RMS norm", partial(_norm, *form)
    code = getattr(type(module).forward, "__code__", None)
    if code and set(code.co_names) == set(module._modules) == _GATED and (kind := _activation_kind(module.act_fn)):
        return ("gated MLP", partial(_gated, kind)) if _is_gated(module, kind) else None
    return None


def _agree(stock: Callable[[], Any], expected: Tensor) -> bool:
    try:
        with torch.no_grad():
            return bool(torch.allclose(stock().float(), expected.float(), rtol=1e-5, atol=2e-6))
    except Exception:  # A module that cannot take the probe is something else.
        return False


def _probe(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _activation_kind(module: Any) -> str | None:
    if module._parameters or module._buffers or module._modules or getattr(module, "inplace", False):
        return None
    x = _probe(4, 64) * torch.tensor([[0.1], [1], [3], [100]], device="cpu")
    return next((kind for kind, f in ACTIVATIONS.items() if _agree(lambda: forwards.stock(module, x), f(x))), None)


def _norm_form(module: Any) -> tuple[str, float] | None:
    """The attribute that holds epsilon, and what is added to the weight: Gemma stores it less 1."""
    weight = module._parameters.get("weight")
    epsilon = next((name for name in _EPSILONS if isinstance(getattr(module, name, None), float)), None)
    if epsilon is None or type(weight) is not nn.Parameter or weight.ndim != 1 or len(module.state_dict()) != 1:
        return None
    # On a float32 stand-in for the weight, with rows small enough for epsilon to count.
    x, weight = _probe(3, len(weight)) * torch.tensor([[1e-3], [1], [30]], device="cpu"), _probe(len(weight))
    stand_in = _with(module, _parameters={"weight": weight})
    forms = {offset: rms_norm(x, weight + offset, getattr(module, epsilon)) for offset in (0.0, 1.0)}
    return next(
        ((epsilon, offset) for offset, y in forms.items() if _agree(lambda: forwards.stock(stand_in, x), y)), None
    )


def _is_gated(module: nn.Module, kind: str) -> bool:
    x, parts = _probe(4, 16), {"gate_proj": torch.sin, "up_proj": torch.cos, "down_proj": torch.atan}
    stand_in = _with(module, **parts, act_fn=ACTIVATIONS[kind])
    return _agree(lambda: forwards.stock(stand_in, x), (ACTIVATIONS[kind](x.sin()) * x.cos()).atan())


def _with(module: nn.Module, **attributes: Any) -> nn.Module:
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module) | attributes)
    return stand_in


def _takes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """One tensor on a CPU, outside `torch.compile`, which fuses all of these itself."""
    return len(args) == 1 and not kwargs and is_eager(args[0]) and args[0].is_cpu and not args[0].is_nested


def _activation(kind: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    return activation(args[0], kind=kind) if _takes(args, kwargs) else forwards.stock(module, *args, **kwargs)


def _gated(kind: str, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not _takes(args, kwargs) or forwards.has_hooks(module.act_fn):
        return forwards.stock(module, *args, **kwargs)
    return module.down_proj(activation(module.gate_proj(args[0]), module.up_proj(args[0]), kind=kind))


def _norm(epsilon: str, offset: float, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    # In half precision, the libraries differ in where they round.
    if not (_takes(args, kwargs) and args[0].dtype == module.weight.dtype == torch.float32):
        return forwards.stock(module, *args, **kwargs)
    return rms_norm(args[0], module.weight + offset if offset else module.weight, getattr(module, epsilon))


def _dropout(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not (module.training and 0 < module.p < 1 and not module.inplace and _takes(args, kwargs)):
        return forwards.stock(module, *args, **kwargs)
    return (args[0] * dropout_mask(args[0], args[0].shape, module.p).view(torch.uint8)).mul_(1 / (1 - module.p))
