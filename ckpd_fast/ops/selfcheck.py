"""Each backend of each op, checked against its reference on a device, in float32 and in bfloat16.

On a GPU, an op is checked before `"auto"` first runs it, and a pass is remembered for that kind of GPU and this code.
"""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path

import torch

from ckpd_fast import kernels
from ckpd_fast.ops import backends, machine, tuning
from ckpd_fast.ops.adapter import op as adapter
from ckpd_fast.ops.blocks import attending, pointwise
from ckpd_fast.ops.conv import op as conv
from ckpd_fast.ops.conv import update as conv_step
from ckpd_fast.ops.covariance import op as covariance
from ckpd_fast.ops.cuda import compiler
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
    (attending.ATTENTION, attending.probe),
    (pointwise.ACTIVATION, pointwise.probe_activation),
    (pointwise.RMS_NORM, pointwise.probe_rms_norm),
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


def _with_every_tile(op: str, backend: str, device: torch.device) -> Iterator[Check]:
    """With the usual tiles, and then with each that the tuned table holds, which the small inputs would not reach."""
    for dtype in TOLERANCES:
        with tuning.watching() as asked:
            usual = check(op, backend, device, dtype)
        yield usual
        decisions = {(question.decision, question.dtype) for question in asked.values()}
        tuned = {(e.decision, e.winner) for e in tuning.entries(device) if (e.decision, e.dtype) in decisions}
        for decision, winner in sorted(tuned):
            with tuning.forcing({decision: winner}):
                result = check(op, backend, device, dtype)
            yield result


def _judge(op: backends.Op, backend: str, device: torch.device) -> None:
    """A backend that fails is switched off with a warning. Only a pass is remembered: a failure may be a full GPU."""
    results = [result for result in _with_every_tile(op.name, backend, device) if result.available]
    failure = next((result for result in results if not result.passed), None)
    if device.type == "cuda" and results:
        mark = _pass_mark(op.name, backend, device)
        with suppress(OSError):  # a home that cannot be written to only costs the next process this check again
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.unlink(missing_ok=True) if failure else mark.touch()
    if failure:
        op.failed[backend, device.type] = f"it failed its check ({failure.detail})"
        warnings.warn(
            f"the {backend} backend of {op.name} failed its check on {device} in {failure.dtype} ({failure.detail}); "
            "plain PyTorch runs in its place",
            RuntimeWarning,
            stacklevel=1,
        )


def _kernels(op: backends.Op, device: torch.device) -> list[str]:
    return [backend for backend in op.automatic(device.type) if backend != backends.REFERENCE]


def settle(op: str, device: torch.device) -> backends.Choice:
    """The backend that `"auto"` takes in float32, once those that fail a check are switched off with a warning."""
    table = OPS[op][0]
    table.vetted.add(device)
    for backend in _kernels(table, device):
        _judge(table, backend, device)
    check(op, "auto", device, torch.float32)
    return backends.last_choices()[op]


@cache
def _code() -> str:
    """A digest of all that makes the GPU's machine code."""
    folders = [*map(Path, kernels.__path__), compiler.SOURCES / "cuda", Path(compiler.__file__).parent]
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.*"))]
    versions = [found.version for name in ("ckpd_fast", "triton") for found in distributions(name=name)]
    return hashlib.sha256(repr((torch.__version__, versions, sources)).encode()).hexdigest()


def _pass_mark(op: str, backend: str, device: torch.device) -> Path:
    winners = sorted({(entry.decision, entry.dtype, entry.winner) for entry in tuning.entries(device)})
    key = hashlib.sha256(repr((machine.kind_of(device), _code(), winners)).encode()).hexdigest()
    return machine.cache_folder() / "checked" / f"{op}-{backend}-{key[:24]}"


def vet(op: backends.Op, device: torch.device) -> None:
    """Check those of an op's GPU kernels that have not passed on this kind of GPU before."""
    if torch.cuda.is_current_stream_capturing():
        return
    op.vetted.add(device)
    marks = {backend: _pass_mark(op.name, backend, device) for backend in _kernels(op, device) if op.name in OPS}
    if due := [backend for backend, mark in marks.items() if not os.access(mark, os.F_OK)]:
        # The caller may be inside an op, a mode or autocast. A new thread is inside none of them.
        with ThreadPoolExecutor(1) as fresh:
            fresh.submit(_judge_apart, op, due, device).result()


def _judge_apart(op: backends.Op, due: list[str], device: torch.device) -> None:
    with ExitStack() as stack:
        if debug_mode := torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, debug_mode)
        # Autograd's own thread may be the one that waits for this.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.cuda.device(device))
        for backend in due:
            _judge(op, backend, device)


def guard(device: torch.device, also: tuple[str, ...] = ()) -> None:
    """Check the GPU kernels of adaptation, and of the ops named, before anything is timed or recorded."""
    for op, _ in map(OPS.__getitem__, (*_ADAPTING, *also)):
        if device.type == "cuda" and device not in op.vetted:
            vet(op, device)
