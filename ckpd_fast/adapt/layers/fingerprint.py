"""Tell whether statistics or a plan belong to a weight, without storing the weight."""

import torch
from torch import Tensor

from ckpd_fast.runtime import upload


def fingerprint(weight: Tensor) -> Tensor:
    """W p for a fixed vector p: (d_out,) float32. Unlike a hash, it survives a change of device or precision."""
    probe = torch.arange(1, weight.shape[1] + 1, dtype=torch.float64, device=weight.device).square().sin()
    with torch.autocast(weight.device.type, enabled=False):
        return weight.float() @ probe.float()


def mismatch(current: Tensor, stored: Tensor) -> Tensor:
    """How far apart two fingerprints are, for the size of the first. It does not wait for the device."""
    if current.shape != stored.shape:
        return current.new_full((), torch.inf)
    gap = (current - upload(stored, current.device)).norm()
    return torch.where(gap == 0, gap, gap / current.norm())


def matches(weight: Tensor, stored: Tensor, tolerance: float) -> bool:
    """Whether `weight` is within a relative `tolerance` of the weight that gave `stored`."""
    return bool(mismatch(fingerprint(weight), stored) <= tolerance)


def place_between(weight: Tensor, first: Tensor, second: Tensor) -> float:
    """Where the weight lies on the line from the one that gave `first` (0) to the one that gave `second` (1).

    It is 1 if the two cannot be told apart.
    """
    first, step = first.to(weight.device), (second.to(first) - first).to(weight.device)
    if step.norm() <= 1e-5 * first.norm():
        return 1.0
    return float((fingerprint(weight) - first) @ step / step.square().sum())
