"""Each backend of each op, checked against its reference on a device."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch

from ckpd_fast.ops import backends
from ckpd_fast.ops.adapter import op as adapter
from ckpd_fast.ops.conv import op as conv
from ckpd_fast.ops.conv import update as conv_step
from ckpd_fast.ops.covariance import op as covariance
from ckpd_fast.ops.scan import grid, sequence
from ckpd_fast.ops.scan import op as scan
from ckpd_fast.ops.scan import update as scan_step
from ckpd_fast.ops.svd import op as svd

TOLERANCE = 1e-4
"""Of the largest error against float64, relative to the largest value. Right fp32 kernels give about 1e-6."""

Probe = Callable[[torch.device, str], float]
_PROBED: list[tuple[backends.Op, Probe]] = [
    (covariance.COVARIANCE, covariance.probe),
    (covariance.CROSS, partial(covariance.probe, cross=True)),
    (adapter.ADAPTER, adapter.probe),
    (svd.SVD, svd.probe),
    (scan.SCAN, sequence.probe),
    (scan.GRID_SCAN, grid.probe),
    (conv.CONV, conv.probe),
    (scan_step.SCAN_STEP, scan_step.probe),
    (conv_step.CONV_STEP, conv_step.probe),
]
OPS = {op.name: (op, probe) for op, probe in _PROBED}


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
    except backends.Unavailable as refusal:
        return Check(backend, False, False, refusal.reason)
    except Exception as failure:  # A kernel that does not compile or launch fails its check like a wrong one.
        return Check(backend, True, False, f"{type(failure).__name__}: {failure}".splitlines()[0])
    return Check(backend, True, error <= TOLERANCE, f"error {error:.1e}")


def check_all(op: str, device: torch.device) -> Iterator[Check]:
    for backend in OPS[op][0].backends:
        yield check(op, backend, device)


def settle(op: str, device: torch.device) -> backends.Choice:
    """The backend that `"auto"` takes once those that fail their check are switched off, each with a warning."""
    while True:
        result = check(op, "auto", device)
        choice = backends.last_choices()[op]
        if result.passed or choice.backend == backends.REFERENCE:
            return choice
        OPS[op][0].failed[choice.backend, device.type] = f"it failed its check ({result.detail})"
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
