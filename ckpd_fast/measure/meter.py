"""Wall time and peak memory of a piece of work, on a CPU or a CUDA device."""

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ckpd_fast.runtime import synchronize


@dataclass
class Reading:
    """`peak_bytes` is the growth over the start: of allocated memory on CUDA, of resident memory on a CPU.

    It is None where the system cannot tell.
    """

    seconds: float = 0.0
    peak_bytes: int | None = None


@contextmanager
def measure(device: torch.device, memory: bool = True) -> Iterator[Reading]:
    """Measure the block; the reading is filled in when it ends. Blocks cannot be nested."""
    reading = Reading()
    synchronize(device)
    before = _reset_peak(device) if memory else None
    start = time.perf_counter()
    yield reading
    synchronize(device)
    reading.seconds = time.perf_counter() - start
    if before is not None:
        reading.peak_bytes = _peak(device) - before


def _reset_peak(device: torch.device) -> int | None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return _peak(device)
    try:
        # Freed pages that malloc still holds would be reused without showing as growth.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
