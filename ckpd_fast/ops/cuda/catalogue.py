"""Every CUDA kernel: the body in `csrc/cuda` that it runs, and what a launch of it needs."""

from dataclasses import dataclass
from functools import cache
from itertools import product

ELEMENTS = ("float", "Half", "Bfloat16")
"""In the order of `abi.DTYPES`."""


@dataclass(frozen=True)
class Kernel:
    name: str
    header: str
    body: str
    argument: str
    threads: int
    shared: str = ""
    """The type that fills its shared memory."""
    shared_bytes: int = 0
    resident: int = 1
    """Blocks that should fit one multiprocessor, which bounds the registers."""
    channels: int = 0
    states: int = 0
    steps: int = 0
    """With `channels` and `states`, what a block of a scan takes at once."""

    def source(self) -> str:
        size = f"static_assert(sizeof({self.shared}) == {self.shared_bytes});\n" if self.shared else ""
        return (
            f'#include "cuda/{self.header}.cuh"\n{size}'
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident})\n'
            f"{self.name}(const __grid_constant__ {self.argument} call) {{ {self.body}(call); }}\n"
        )


# By direction and size: a thread's channels and states, threads along each, steps in a chunk; then `resident` and
# `shared_bytes`. With few states, small patches keep enough threads busy. With many, large ones save shared traffic.
_TILES = {
    ("forward", False): ((2, 2, 16, 8, 16), 3, 23296),
    ("forward", True): ((4, 8, 8, 16, 8), 3, 27264),
    ("backward", False): ((2, 4, 16, 4, 8), 4, 36784),
    ("backward", True): ((4, 4, 8, 16, 8), 2, 80304),
}


@cache
def tile_scan(direction: str, many: bool, dtype: int) -> Kernel:
    sizes, resident, shared_bytes = _TILES[direction, many]
    patch_channels, patch_states, across, down, steps = sizes
    shape, element = f"Shape<{', '.join(map(str, sizes))}>", ELEMENTS[dtype]
    return Kernel(
        f"tile_{direction}_{patch_states * down}_{element}",
        f"scan_{direction}",
        f"scan_{direction}<{shape}, {element}>",
        "ckpd_scan",
        across * down,
        f"{direction.capitalize()}Shared<{shape}>",
        shared_bytes,
        resident,
        patch_channels * across,
        patch_states * down,
        steps,
    )


_LANES = {
    "forward": ("scan_lane_forward", "lane_forward", "LaneOperands", 1024, 12),
    "backward": ("scan_lane_backward", "lane_backward", "LaneBackwardShared", 20224, 8),
    "segments": ("scan_segments", "segments_from_zero", "LaneOperands", 1024, 16),
}


@cache
def lane_scan(job: str, packed: bool, dtype: int) -> Kernel:
    header, body, shared, shared_bytes, resident = _LANES[job]
    name = f"lane_{job}_{'packed' if packed else 'strided'}_{ELEMENTS[dtype]}"
    body = f"{body}<{ELEMENTS[dtype]}, {str(packed).lower()}>"
    return Kernel(name, header, body, "ckpd_scan", 32, shared, shared_bytes, resident, channels=32, states=16, steps=8)


@cache
def conv(direction: str, dtype: int) -> Kernel:
    body, shared = f"conv_{direction}", ("TapSums", 5120) if direction == "backward" else ("", 0)
    return Kernel(f"{body}_{ELEMENTS[dtype]}", "conv", f"{body}<{ELEMENTS[dtype]}>", "ckpd_conv", 256, *shared)


CHAIN = Kernel("segment_chain", "scan_segments", "chain_segments", "ckpd_scan", 128)
SCAN_STEP = Kernel("scan_step", "steps", "step_scan", "ckpd_scan_step", 128)
CONV_STEP = Kernel("conv_step", "steps", "step_conv", "ckpd_conv_step", 128)


def every_kernel() -> list[Kernel]:
    dtypes = range(len(ELEMENTS))
    return [
        *(tile_scan(*tile, dtype) for tile, dtype in product(_TILES, dtypes)),
        *(lane_scan(*case) for case in product(_LANES, (True, False), dtypes)),
        *(conv(*case) for case in product(("forward", "backward"), dtypes)),
        CHAIN,
        SCAN_STEP,
        CONV_STEP,
    ]
