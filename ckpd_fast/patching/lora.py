"""PEFT's LoRA layer as one fused op. Whatever else the layer may be asked to do stays with PEFT's own code."""

from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast import adapt, ops
from ckpd_fast.ops.adapter import many_tokens
from ckpd_fast.ops.blocks import dropout_mask
from ckpd_fast.ops.tracing import needs_plain_pytorch
from ckpd_fast.patching import forwards, linear


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def parts_of_adapters(model: nn.Module) -> set[nn.Module]:
    """The modules that hold the factors of PEFT's adapters, of any method."""
    holders = (
        getattr(module, name, None) for module in model.modules() for name in getattr(module, "adapter_layer_names", ())
    )
    return {part for holder in holders if isinstance(holder, nn.Module) for part in holder.modules()}


def obstacle(module: Any) -> str | None:
    """Why the active adapters cannot be fused; None if they can."""
    base = module.base_layer
    if (
        not adapt.has_plain_forward(base)
        or forwards.is_taken(base)
        or not linear.is_plain(base._parameters.get("weight"))
    ):
        return "its base layer is quantized, sharded, offloaded or no plain linear layer"
    parts = [base]
    for name in _active(module):
        a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        plain = type(a) is type(b) is nn.Linear and b.bias is None and type(dropout) in (nn.Dropout, nn.Identity)
        if name in module.lora_variant or not (plain and linear.is_plain(a.weight) and linear.is_plain(b.weight)):
            return f"the adapter {name!r} is a variant of LoRA, such as DoRA"
        parts += [a, b, dropout]
    return "a part of it has hooks" if any(forwards.has_hooks(part) for part in parts) else None


def _active(module: Any) -> list[str]:
    return [name for name in module.active_adapters if name in module.lora_A]


def forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    base, names = module.base_layer, _active(module)
    idle = (
        len(args) != 1 or kwargs or module.disable_adapters or module.merged or not names or needs_plain_pytorch("auto")
    )
    if idle or obstacle(module) or (weight := linear.matrix_of(base)) is None:
        return forwards.stock(module, *args, **kwargs)
    x = args[0]
    int8 = getattr(base, "weight_int8", None)
    rounds = int8 is not None and int8.takes(x)
    dropouts = [module.lora_dropout[name] for name in names]
    rates = [dropout.p if dropout.training and isinstance(dropout, nn.Dropout) else 0 for dropout in dropouts]
    # The op takes one mask, and only in int8. Adapters that each drop inputs of their own need one each.
    if (any(rates) and not (rounds and len(names) == 1 and rates[0] < 1)) or not (
        rounds or _suits(x, weight, module, names)
    ):
        return forwards.stock(module, x)
    bs = [_scaled(module.lora_B[name].weight, module.scaling[name] / (1 - rates[0])) for name in names]
    b, a = (
        (bs[0], module.lora_A[names[0]].weight)
        if len(names) == 1
        else (torch.cat(bs, 1), torch.cat([module.lora_A[name].weight for name in names]))
    )
    if int8 is None or not rounds:
        return ops.adapter_linear(x, weight, b, a, base.bias)
    return int8.product(x, weight, base.bias, b, a, None, dropout_mask(x, x.shape, rates[0]) if rates[0] else None)


def _scaled(b: Tensor, scale: float) -> Tensor:
    return b if scale == 1 else b * scale


def _suits(x: Tensor, weight: Tensor, module: Any, names: list[str]) -> bool:
    """Whether `adapter_linear` takes these tensors and is the faster. On a CPU it is only level with few tokens."""
    factors = [holder[name].weight for name in names for holder in (module.lora_A, module.lora_B)]
    dtypes = all(
        t.dtype == x.dtype or (t.dtype == torch.float32 and x.dtype != torch.float64) for t in (weight, *factors)
    )
    if not dtypes or x.is_nested or not x.numel():
        return False
    return x.is_cuda or (x.is_cpu and many_tokens(x.numel() // x.shape[-1], *weight.shape))
