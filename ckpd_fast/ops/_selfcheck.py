"""Each backend of each op, checked against its reference on a device."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch

from ckpd_fast.ops import _adapter, _backends, _causal_conv1d, _covariance, _selective_scan, _selective_scan_2d, _svd

TOLERANCE = 1e-4
"""Of the largest error against float64, relative to the largest value. Right fp32 kernels give about 1e-6."""

Probe = Callable[[torch.device, str], float]
OPS: dict[str, tuple[tuple[str, ...], Probe]] = {
    "accumulate_covariance": (_covariance.BACKENDS, _covariance.probe),
    "accumulate_cross": (_covariance.BACKENDS, partial(_covariance.probe, cross=True)),
    "adapter_linear": (_adapter.BACKENDS, _adapter.probe),
    "batched_svd": (_svd.BACKENDS, _svd.probe),
    "selective_scan": (_selective_scan.BACKENDS, _selective_scan.probe),
    "selective_scan_2d": (_selective_scan_2d.BACKENDS, _selective_scan_2d.probe),
    "causal_conv1d": (_causal_conv1d.BACKENDS, _causal_conv1d.probe),
}


@dataclass(frozen=True)
class Check:
    backend: str
    available: bool
    passed: bool
    detail: str


def check(op: str, backend: str, device: torch.device) -> Check:
    try:
        with torch.autocast(device.type, enabled=False):
            error = OPS[op][1](device, backend)
    except _backends.Unavailable as refusal:
        return Check(backend, False, False, refusal.reason)
    except Exception as failure:  # A kernel that does not compile or launch fails its check like a wrong one.
        return Check(backend, True, False, f"{type(failure).__name__}: {failure}".splitlines()[0])
    return Check(backend, True, error <= TOLERANCE, f"error {error:.1e}")


def check_all(op: str, device: torch.device) -> Iterator[Check]:
    for backend in dict.fromkeys((*OPS[op][0], _backends.REFERENCE)):
        yield check(op, backend, device)


def settle(op: str, device: torch.device) -> _backends.Choice:
    """The backend that `"auto"` takes once those that fail their check are switched off, each with a warning."""
    while True:
        result = check(op, "auto", device)
        choice = _backends.last_choices()[op]
        if result.passed or choice.backend == _backends.REFERENCE:
            return choice
        _backends.disable(op, choice.backend, device, f"it failed its check ({result.detail})")
        warnings.warn(
            f"the {choice.backend} backend of {op} failed its check on {device} ({result.detail}); "
            "plain PyTorch runs in its place",
            RuntimeWarning,
            stacklevel=1,
        )


@cache
def guard(device: torch.device) -> None:
    """Check the GPU kernels once, before anything trains on them."""
    if device.type == "cuda":
        for op in OPS:
            settle(op, device)
