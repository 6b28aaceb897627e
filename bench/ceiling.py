"""The measured matmul and memory-bandwidth ceilings of a device."""

import time
from collections.abc import Callable
from functools import cache

import torch

from ckpd_fast.measure.meter import synchronize


@cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    n = 8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 1024
    a, b, out = torch.randn(3, n, n, device=device).to(dtype)
    return 2 * n**3 / _best(lambda: torch.mm(a, b, out=out), device)


@cache
def bytes_per_second(device: torch.device) -> float:
    """Of a copy far larger than any cache, counting the bytes read and the bytes written."""
    source, out = torch.ones(2, 1 << (28 if device.type == "cuda" else 25), device=device)
    return 2 * source.nbytes / _best(lambda: out.copy_(source), device)


def _best(run: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(6):
        synchronize(device)
        start = time.perf_counter()
        run()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
