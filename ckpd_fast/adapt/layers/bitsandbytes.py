"""Weights that bitsandbytes has packed into 4 or 8 bits. The library is imported only if a model has its layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

SAME_WEIGHT = 0.4
"""How far 4 bits can move a fingerprint, with room to spare. That of an unrelated weight is about 1.4 away."""


def bits_of(kind: type) -> int | None:
    """4 or 8 for bitsandbytes' linear layers, and None for any other class."""
    names = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("bitsandbytes.")}
    return 4 if "Linear4bit" in names else 8 if "Linear8bitLt" in names else None


def is_packed(module: Any) -> bool:
    """Such a layer is packed only once it has been moved to a device."""
    if not (bits := bits_of(type(module))) or module.weight.is_meta:
        return False
    return getattr(module.weight, "quant_state", None) is not None if bits == 4 else module.weight.dtype == torch.int8


def unpack(module: Any) -> Tensor:
    """The W (d_out, d_in) that the layer applies, as a new floating-point tensor."""
    if bits_of(type(module)) == 8:
        return _unpack(module, module.weight.data, _row_scales(module))
    _leave_inference_layout(module)
    return _unpack(module, module.weight.data, module.weight.quant_state)


def repack(module: Any, weight: Tensor) -> None:
    """Make `weight` the layer's W, as nearly as its format allows."""
    stored = module.weight
    stored.data, scales = _pack(module, weight)
    if bits_of(type(module)) == 8:
        stored.CB, stored.SCB, module.state.CB, module.state.SCB = stored.data, scales, None, None
    else:
        stored.quant_state = module.quant_state = scales


def rounded(module: Any, weight: Tensor) -> Tensor:
    """The W that `repack` would leave."""
    return _unpack(module, *_pack(module, weight))


def _pack(module: Any, weight: Tensor) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

    if bits_of(type(module)) == 8:
        return int8_vectorwise_quant(weight.half().contiguous())[:2]
    state = module.weight.quant_state
    return quantize_4bit(
        weight.to(state.dtype).contiguous(),
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        quant_type=state.quant_type,
        quant_storage=module.weight.dtype,
    )


def _unpack(module: Any, packed: Tensor, scales: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return packed * (scales[:, None] / 127) if bits_of(type(module)) == 8 else dequantize_4bit(packed, scales)


def prepare_for_training(model: nn.Module) -> bool:
    """Undo what a forward pass does to packed layers, where that would break training or resuming. False if none."""
    layers: list[Any] = list(filter(is_packed, model.modules()))
    for module in layers:
        if bits_of(type(module)) == 4:
            _leave_inference_layout(module)
            module.support_avx512bf16_for_cpu = False
        else:
            # `load_state_dict` looks for the scales on the weight, and a forward pass moves them away.
            module.weight.CB, module.weight.SCB = module.weight.data, _row_scales(module)
    return bool(layers)


@contextmanager
def keeping_layout(model: nn.Module) -> Iterator[None]:
    """Inside the block, a forward pass in eval mode leaves the 4-bit weights as they are."""
    layers: list[Any] = [module for module in model.modules() if vars(module).get("support_avx512bf16_for_cpu")]
    for module in layers:
        module.support_avx512bf16_for_cpu = False
    try:
        yield
    finally:
        for module in layers:
            module.support_avx512bf16_for_cpu = True


def _row_scales(module: Any) -> Tensor:
    return module.state.SCB if module.weight.SCB is None else module.weight.SCB


def _leave_inference_layout(module: Any) -> None:
    """In eval mode some CPUs reorder a 4-bit weight for a kernel that has no backward pass. Saving reverses that."""
    if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
        module.state_dict()
    # Without double quantisation, bitsandbytes 0.51 leaves the blocks' scales in that kernel's order.
    if (state := module.weight.quant_state).absmax.ndim == 2:
        state.absmax = state.absmax.T.flatten().float()
