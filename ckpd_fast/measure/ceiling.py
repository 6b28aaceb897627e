"""The measured matmul and memory-bandwidth ceilings of a device."""

import time
from collections.abc import Callable
from functools import lru_cache, partial

import torch

from ckpd_fast import ops
from ckpd_fast.ops import gemm, svd
from ckpd_fast.runtime import synchronize
from ckpd_fast.seeds import seeded

CACHED_BYTES = 8 << 20
"""A CPU op that moves no more than this is held to the bandwidth of the cache."""


def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Of a large matmul. `torch.int8` stands for our int8 layer."""
    side = 1536 if device.type == "cpu" and dtype == torch.float32 else 1024
    # A faster device needs a larger matmul to reach its rate.
    while True:
        rate = linear_rate(device, dtype, side, side, side, torch.get_num_threads())
        if side >= 8192 or 2 * side**3 / rate > 2e-3:
            return rate
        side *= 2


@lru_cache(256)
def linear_rate(device: torch.device, dtype: torch.dtype, tokens: int, d_in: int, d_out: int, threads: int) -> float:
    """Operations a second in a linear layer of this shape, with the `threads` that are set now."""
    with seeded("ceiling", device=device):
        x, weight = (torch.randn(rows, d_in, device=device, dtype=torch.float32) for rows in (tokens, d_out))
    if dtype == torch.int8:
        runs = [partial(ops.int8_linear, x, weight)]
    else:
        runs = [partial(gemm.linear, x := x.to(dtype), weight := weight.to(dtype))]
        runs += [partial(svd.product, x, weight.T)] * (dtype == torch.float64)
    return 2 * tokens * d_in * d_out / min(_best(run, device) for run in runs)


def bytes_per_second(device: torch.device, cached: bool = False) -> float:
    """Of a copy, counting the bytes read and the bytes written. Unless `cached`, it is far larger than any cache."""
    floats = 1 << 27 if device.type == "cuda" else 1 << 17 if cached else 1 << 25
    return _copy_rate(device, floats, torch.get_num_threads())


@lru_cache(16)
def _copy_rate(device: torch.device, floats: int, threads: int) -> float:
    source, out = torch.ones(2, floats, device=device, dtype=torch.float32)
    return 2 * source.nbytes / _best(lambda: out.copy_(source), device)


@torch.no_grad()
def _best(run: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    with torch.autocast(device.type, enabled=False):
        while len(times) < 5 or (sum(times[1:]) < 0.05 and len(times) < 50):
            synchronize(device)
            start = time.perf_counter()
            run()
            synchronize(device)
            times.append(time.perf_counter() - start)
    return min(times)
