"""Each backend of each op, checked against its reference on a device, in float32 and in bfloat16."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch

from ckpd_fast.ops import backends
from ckpd_fast.ops.adapter import op as adapter
from ckpd_fast.ops.blocks import routing as blocks
from ckpd_fast.ops.conv import op as conv
from ckpd_fast.ops.conv import update as conv_step
from ckpd_fast.ops.covariance import op as covariance
from ckpd_fast.ops.int8 import op as int8
from ckpd_fast.ops.probe import fixed_inputs, relative_error
from ckpd_fast.ops.scan import grid, sequence
from ckpd_fast.ops.scan import op as scan
from ckpd_fast.ops.scan import update as scan_step
from ckpd_fast.ops.svd import op as svd

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""Of the largest error against float64, relative to the largest value. Right kernels give about 1e-6 and 4e-3."""
_INT8_TOLERANCE = 3e-2
"""The int8 layer is compared with the unrounded one, from which a right kernel differs by about 1e-2."""

Probe = Callable[[torch.device, str, torch.dtype], float]
_PROBED: list[tuple[backends.Op, Probe]] = [
    (covariance.COVARIANCE, covariance.probe),
    (covariance.CROSS, partial(covariance.probe, cross=True)),
    (adapter.ADAPTER, adapter.probe),
    (int8.INT8, int8.probe),
    (blocks.ATTENTION, blocks.probe_attention),
    (blocks.GELU, blocks.probe_gelu),
    (svd.SVD, svd.probe),
    (scan.SCAN, sequence.probe),
    (scan.GRID_SCAN, grid.probe),
    (conv.CONV, conv.probe),
    (scan_step.SCAN_STEP, scan_step.probe),
    (conv_step.CONV_STEP, conv_step.probe),
]
OPS = {op.name: (op, probe) for op, probe in _PROBED}
_SUMS = (covariance.COVARIANCE.name, covariance.CROSS.name)
_ADAPTING = (*_SUMS, adapter.ADAPTER.name, svd.SVD.name)


@dataclass(frozen=True)
class Check:
    backend: str
    dtype: torch.dtype
    available: bool
    passed: bool
    detail: str


def matmul_error(device: torch.device) -> float:
    """Of PyTorch's own float32 matmul as it is set now: near 3e-4 with TF32 allowed."""
    a, b = fixed_inputs((256, 256), (256, 256))
    return relative_error(a.to(device) @ b.to(device), a.double() @ b.double())


def _tolerance(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """A backend that calls PyTorch's matmul or convolution may round as the user has allowed them to."""
    if op == int8.INT8.name:
        return _INT8_TOLERANCE
    tolerance = TOLERANCES[torch.float32 if op in (*_SUMS, svd.SVD.name) else dtype]  # these return float32
    borrows = op == adapter.ADAPTER.name or (backend == backends.REFERENCE and op != svd.SVD.name)
    return max(tolerance, 8 * matmul_error(device)) if borrows else tolerance


def check(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> Check:
    try:
        with torch.autocast(device.type, enabled=False):
            error = OPS[op][1](device, backend, dtype)
            tolerance = _tolerance(op, backends.last_choices()[op].backend, device, dtype)
    except backends.Unavailable as refusal:
        return Check(backend, dtype, False, False, refusal.reason)
    except Exception as failure:  # A kernel that does not compile or launch fails its check like a wrong one.
        return Check(backend, dtype, True, False, f"{type(failure).__name__}: {failure}".splitlines()[0])
    return Check(backend, dtype, True, error <= tolerance, f"error {error:.1e}, at most {tolerance:.0e}")


def check_all(op: str, device: torch.device) -> Iterator[Check]:
    for backend in OPS[op][0].backends:
        for dtype in TOLERANCES:
            yield check(op, backend, device, dtype)


def settle(op: str, device: torch.device) -> backends.Choice:
    """The backend that `"auto"` takes in float32, once those that fail a check are switched off with a warning."""
    for dtype in reversed(TOLERANCES):
        while True:
            result = check(op, "auto", device, dtype)
            choice = backends.last_choices()[op]
            if result.passed or choice.backend == backends.REFERENCE:
                break
            OPS[op][0].failed[choice.backend, device.type] = f"it failed its check ({result.detail})"
            warnings.warn(
                f"the {choice.backend} backend of {op} failed its check on {device} in {dtype} ({result.detail}); "
                "plain PyTorch runs in its place",
                RuntimeWarning,
                stacklevel=1,
            )
    return choice


_settle_once = cache(settle)


def guard(device: torch.device, also: tuple[str, ...] = ()) -> None:
    """Check the GPU kernels of adaptation, and of the ops named, once, before anything trains on them."""
    if device.type == "cuda":
        for op in (*_ADAPTING, *also):
            _settle_once(op, device)
