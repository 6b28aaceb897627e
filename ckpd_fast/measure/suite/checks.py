"""Every backend of every op against float64, as `ckpd doctor` checks them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from ckpd_fast.measure.suite.race import Bench, Case
from ckpd_fast.ops import selfcheck
from ckpd_fast.ops.cuda import catalogue, compiler


def cases(bench: Bench) -> Iterator[Case]:
    if bench.on_gpu:
        _compile_side_by_side(bench.device)
    for op in selfcheck.OPS:
        yield partial(_check, bench, op)


def _compile_side_by_side(device: torch.device) -> None:
    """The checks would compile the CUDA kernels one at a time. They also report one that fails."""
    major, minor = torch.cuda.get_device_capability(device)
    with ThreadPoolExecutor() as pool:
        for kernel in catalogue.every_kernel():
            pool.submit(compiler.machine_code, kernel.source(), 10 * major + minor)


def _check(bench: Bench, op: str) -> None:
    checks = [check for check in selfcheck.check_all(op, bench.device) if check.available]
    for check in checks:
        dtype = str(check.dtype).removeprefix("torch.")
        bench.keep(
            "checks",
            {"op": op, "backend": check.backend, "dtype": dtype, "passed": check.passed, "detail": check.detail},
        )
    if failed := [check for check in checks if not check.passed]:
        raise AssertionError(f"the {failed[0].backend} backend of {op} failed its check ({failed[0].detail})")
