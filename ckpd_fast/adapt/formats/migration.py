"""The `state_dict` of an adapted model as releases up to 0.2 stored it.

It has no B₀ and A₀. The weight's key holds the trained W' + BA, beside B and A, and in 0.1 also W' as `frozen`.
"""

import torch
from torch import Tensor

from ckpd_fast.adapt.layers.adapter import Adapter, changed
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.ops.adapter import Start


def is_rounded(trained: Tensor, weight: Tensor, change: tuple[Tensor, Tensor, Start], fitted: bool = False) -> bool:
    """Whether `trained` is `weight` plus the change, up to the coarser of their precisions.

    A change that is known rounds as `trained` did. One that was `fitted` to it is only within a rounding.
    """
    coarser = _coarser(weight, trained)
    trained, rounding = trained.to(weight.device).double(), torch.finfo(coarser).eps
    total = changed(weight.to(coarser), *change)
    if fitted:
        return bool((total - trained).norm() <= max(1e-5, rounding / 3) * trained.norm())
    gap = total.to(coarser).double() - trained.to(coarser)
    return bool(gap.norm() <= (rounding / 16 if coarser.itemsize < 4 else rounding * 8) * trained.norm())


def from_first_layout(
    layer: Layer, adapter: Adapter, given: dict[str, Tensor], stored: Tensor | None
) -> tuple[dict[str, Tensor], Tensor | None]:
    """An adapter's tensors and its layer's W in today's form, from those of a `state_dict`."""
    if not {"b", "a"} <= given.keys() or (layer.packed and "b0" not in given):
        return given, stored
    own, tensors = layer.weight, {name: x.to(adapter.b.dtype) for name, x in given.items() if name != "frozen"}
    tensors["merged"], b, a = tensors["b"].new_zeros(1), tensors["b"], tensors["a"]
    if layer.packed:
        return tensors, None
    if stored is None or "frozen" in given:
        stored = layer.layout.to_stored(changed(given["frozen"].to(b), b, a, None))
    trained = layer.layout.to_matrix(stored)
    if not own.is_meta:
        # With the plan that was trained, its own start is right, and has lost nothing to rounding.
        known: list[Start] = [None] if adapter.b0 is None else [(adapter.b0.detach(), adapter.a0.detach()), None]
        fitted = _fitted_start(changed(own.to(_coarser(own, trained)), b, a, None), trained, len(a))
        for start in (*known, fitted):
            if is_rounded(trained, own, (b, a, start), fitted=start is fitted):
                return tensors | ({"b0": start[0], "a0": start[1]} if start else {}), layer.parameter.detach()
    # It began from other weights, which are lost. The trained ones take their place.
    return tensors | {"b0": b.clone(), "a0": a.clone()}, stored


def _coarser(*tensors: Tensor) -> torch.dtype:
    return max((tensor.dtype for tensor in tensors), key=lambda dtype: torch.finfo(dtype).eps)


def _fitted_start(total: Tensor, trained: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The best B₀A₀ for `total` − `trained`, where `total` is W + BA."""
    part = total.double() - trained.to(total.device)
    sketch = torch.randn(part.shape[1], rank + 8, generator=torch.Generator().manual_seed(0)).to(part)
    # One power iteration keeps the rounding of a half-precision checkpoint out of the basis.
    sketch = torch.linalg.qr(part.T @ (part @ sketch)).Q
    b = torch.linalg.svd(part @ sketch, full_matrices=False).U[:, :rank]
    return b.to(total.dtype), (b.T @ part).to(total.dtype)
