"""Write W' + BA into the layers' own weights, and say what their precision loses."""

import warnings

import torch

from ckpd_fast.adapt import _bitsandbytes
from ckpd_fast.adapt._adapter import Adapter
from ckpd_fast.adapt._layers import Layer

_LOSS_WORTH_A_WARNING = 0.05


def write_merged(injected: list[tuple[Layer, Adapter]]) -> None:
    """Every check and warning comes before the first write."""
    dense, change, lost = {}, 0.0, 0.0
    for layer, adapter in injected:
        original = layer.weight
        merged = adapter.merged(original)
        if not merged.to(original.dtype).isfinite().all():
            raise ValueError(f"model: the adapter of layer {layer.name!r} has diverged to NaN or infinite values")
        if not layer.packed:
            dense[layer.name] = merged
        if (layer.packed or original.dtype != merged.dtype) and (moved := float((merged - original).square().sum())):
            rounded = _bitsandbytes.rounded(layer.owner, merged) if layer.packed else merged.to(original.dtype)
            change, lost = change + moved, lost + float((merged - rounded).square().sum())
    if lost > _LOSS_WORTH_A_WARNING**2 * change:
        warnings.warn(_rounding_message(injected, (lost / change) ** 0.5), RuntimeWarning, stacklevel=3)

    for layer, adapter in injected:
        if not layer.packed:
            layer.parameter.detach().copy_(layer.layout.to_stored(dense[layer.name]))
        # Unpacked weights are held one at a time, since all of them may not fit. Packing again is not exact.
        elif not torch.equal(merged := adapter.merged(original := layer.weight), original.to(merged)):
            _bitsandbytes.repack(layer.owner, merged)


def _rounding_message(injected: list[tuple[Layer, Adapter]], share: float) -> str:
    if any(layer.packed for layer, _ in injected):
        return (
            f"merge: quantising the weights again adds an error of {share:.0%} of what was trained. To avoid it, call "
            "save_adapter in place of merge, then load_adapter and merge on the model loaded without quantisation"
        )
    dtype = next(layer.parameter.dtype for layer, adapter in injected if layer.parameter.dtype != adapter.b.dtype)
    return (
        f"merge: rounding to {dtype} loses {share:.0%} of what was trained. To keep it, call model.float() before "
        "merge, or inject the returned plan into a float32 copy of the original"
    )
