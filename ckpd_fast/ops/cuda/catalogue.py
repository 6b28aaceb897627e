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


# A thread's channels and states, threads along each, steps in a chunk; then `resident`. With few states, small patches
# keep enough threads busy. With many, large ones save shared traffic. A tile is named by its channels × states, and
# its steps. The first two of a direction are the usual ones, for few states and for many; `ckpd tune` tries them all.
TILES = {
    "forward": {
        "32x16, 16 steps": ((2, 2, 16, 8, 16), 3),
        "32x128, 8 steps": ((4, 8, 8, 16, 8), 3),
        "32x64, 8 steps": ((4, 8, 8, 8, 8), 4),
        "32x256, 8 steps": ((4, 8, 8, 32, 8), 1),
        "64x128, 8 steps": ((8, 8, 8, 16, 8), 2),
    },
    "backward": {
        "32x16, 8 steps": ((2, 4, 16, 4, 8), 4),
        "32x64, 8 steps": ((4, 4, 8, 16, 8), 2),
        "32x64, 4 steps": ((4, 4, 8, 16, 4), 3),
        "64x64, 8 steps": ((4, 4, 16, 16, 8), 1),
        "32x128, 8 steps": ((4, 4, 8, 32, 8), 1),
    },
}


def usual_tile(direction: str, many: bool) -> str:
    return list(TILES[direction])[many]


def _shared_bytes(direction: str, channels: int, states: int, across: int, down: int, steps: int) -> int:
    """The size of `ForwardShared` or `BackwardShared`, which the compiler checks."""
    threads, operands = across * down, 8 * steps * (channels + 2 + states)
    if direction == "forward":
        return operands + 4 * (steps * down * channels + threads)
    by_step = 8 * (down * channels + 2) + 8 * across * (states + 2) + 4 * (channels + 4) + 20 * channels
    return operands + steps * by_step + 8 * threads + 48


@cache
def tile_scan(direction: str, tile: str, dtype: int) -> Kernel:
    sizes, resident = TILES[direction][tile]
    patch_channels, patch_states, across, down, steps = sizes
    channels, states = patch_channels * across, patch_states * down
    shape, element = f"Shape<{', '.join(map(str, sizes))}>", ELEMENTS[dtype]
    label = states if tile in list(TILES[direction])[:2] else f"{channels}x{states}x{steps}"
    return Kernel(
        f"tile_{direction}_{label}_{element}",
        f"scan_{direction}",
        f"scan_{direction}<{shape}, {element}>",
        "ckpd_scan",
        across * down,
        f"{direction.capitalize()}Shared<{shape}>",
        _shared_bytes(direction, channels, states, across, down, steps),
        resident,
        channels,
        states,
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
    """Those that an untuned GPU runs."""
    dtypes = range(len(ELEMENTS))
    return [
        *(tile_scan(way, usual_tile(way, many), dtype) for way, many, dtype in product(TILES, (False, True), dtypes)),
        *(lane_scan(*case) for case in product(_LANES, (True, False), dtypes)),
        *(conv(*case) for case in product(("forward", "backward"), dtypes)),
        CHAIN,
        SCAN_STEP,
        CONV_STEP,
    ]
