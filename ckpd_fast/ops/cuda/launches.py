"""The functions of `ckpd.h` for a GPU: which kernels a call takes, with how many blocks, and what buffers they need."""

import ctypes
from collections.abc import Iterable

import torch

from ckpd_fast.ops import tuning
from ckpd_fast.ops.bridges import abi
from ckpd_fast.ops.cuda import catalogue, compiler
from ckpd_fast.ops.cuda.catalogue import Kernel
from ckpd_fast.ops.cuda.driver import Driver

_SCHEDULERS = 4  # in a multiprocessor
# Time is cut into enough segments to give each scheduler this many warps, which hide each other's waits.
_BUSY_WARPS = {"whole": 0, "2 warps": 2, "4 warps": 4, "8 warps": 8}
# Estimates, in the time that a busy scheduler gives to one warp: a warp with no other to hide its waits, and a warp
# with the extra pass and the two launches that segments need.
_LONE_WARP, _SEGMENTED = 1.4, 1.75
_SHORTEST_SEGMENT = 32
_SEGMENT_MULTIPLE = 16  # every kernel's chunk divides it
_CONV_SPAN = 512  # kSpan in conv.cuh
_SCAN_VIEWS = ("u", "delta", "z", "y", "out", "dout", "du", "ddelta", "dz")


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _direction(call: abi.Scan | abi.Conv) -> str:
    return "backward" if call.backward else "forward"


def _in_lanes(s: abi.Scan) -> bool:
    return s.states <= 16 and not s.height


def _packed(s: abi.Scan) -> bool:
    """Whether every view's tokens can be moved four at a time."""
    quad = 4 * abi.DTYPES[s.dtype].itemsize
    views = [view for name in _SCAN_VIEWS if (view := getattr(s, name)).data]
    return s.length % 4 == 0 and all(
        v.token == 1 and v.data % quad == v.batch % 4 == v.group % 4 == v.channel % 4 == 0 for v in views
    )


def _tasks(s: abi.Scan, kernel: Kernel) -> int:
    return s.batch * s.segments * (1 if s.height else s.groups) * _ceil(s.channels, kernel.channels)


def _usual_cut(warps: int, schedulers: int) -> str:
    """Time stays whole, unless filling the GPU saves more time than segments cost."""
    whole, cut = max(_LONE_WARP, _ceil(warps, schedulers)), _SEGMENTED * warps / schedulers
    return "4 warps" if 0 < cut < whole else "whole"


def _segment_floats(s: abi.Scan) -> tuple[int, ...]:
    """The sizes of `starts`, `ends` and `spans`, each keeping what follows it aligned."""
    spans = s.batch * s.segments * s.groups * s.channels if s.segments > 1 else 0
    return spans * s.padded_states, spans * s.padded_states * s.backward, _ceil(spans, 16) * 16


class Launches:
    def __init__(self, driver: Driver, device: torch.device | None = None) -> None:
        """`device` says whose tuned table applies. Without one, the usual tiles run."""
        self._driver, self._device = driver, device

    def call(self, function: str, argument: ctypes.Structure) -> None:
        getattr(self, function.removeprefix("ckpd_"))(argument)

    def scan_plan(self, s: abi.Scan) -> None:
        kernel = self._scan_kernel(s)
        s.padded_states = _ceil(s.states, kernel.states) * kernel.states
        s.accumulate = bool(s.height or s.padded_states > kernel.states)
        s.segments = 1
        # A grid's four orders add into one output, which segments would do in no fixed order.
        wanted = 1 if s.height else self._segments(s, _tasks(s, kernel) * kernel.threads // 32)
        s.segment_length = _ceil(max(_ceil(s.length, wanted), _SHORTEST_SEGMENT), _SEGMENT_MULTIPLE) * _SEGMENT_MULTIPLE
        s.segments = _ceil(s.length, s.segment_length)
        # Atomic adds commute exactly when no two blocks share an address.
        s.batch_parts = s.batch * s.segments if s.deterministic else 1
        s.channel_parts = _ceil(s.channels, kernel.channels) if s.deterministic else 1
        checkpoints = self._scan_blocks(s, kernel) * s.segment_length // kernel.steps * kernel.channels * kernel.states
        s.workspace_floats = sum(_segment_floats(s)) + checkpoints * s.backward

    def scan_run(self, planned: abi.Scan) -> None:
        s = abi.Scan.from_buffer_copy(planned)
        packed = _packed(s)
        strides = [getattr(s, name).token for name in _SCAN_VIEWS] + [s.groups * s.padded_states]
        if (_in_lanes(s) or s.segments > 1) and max(strides) >= 2**30:
            raise RuntimeError("the scan takes tokens that lie fewer than 2³⁰ elements apart; pass contiguous tensors")
        if s.segments > 1:
            for name, floats in zip(("starts", "ends", "spans"), _segment_floats(s), strict=True):
                setattr(s, name, s.workspace)
                s.workspace += 4 * floats
            kernel = catalogue.lane_scan("segments", packed, s.dtype)
            self._driver.launch(kernel, _tasks(s, kernel) * s.padded_states // kernel.states, s)
            self._by_thread(catalogue.CHAIN, s.batch * s.groups * s.padded_states * s.channels, s)
            s.first, s.state, s.dfirst = s.starts, s.ends if s.backward else None, None
        kernel = self._scan_kernel(s, packed)
        self._driver.launch(kernel, self._scan_blocks(s, kernel), s)

    def conv_plan(self, c: abi.Conv) -> None:
        c.parts = c.batch * _ceil(c.length, _CONV_SPAN)

    def conv_run(self, c: abi.Conv) -> None:
        kernel = catalogue.conv(_direction(c), c.dtype)
        channels = kernel.threads // 32 if c.x.token == 1 else 32
        self._driver.launch(kernel, c.parts * _ceil(c.channels, channels), c)

    def scan_step_run(self, s: abi.ScanStep) -> None:
        self._by_thread(catalogue.SCAN_STEP, s.batch * s.heads * s.channels, s)

    def conv_step_run(self, c: abi.ConvStep) -> None:
        self._by_thread(catalogue.CONV_STEP, c.batch * c.channels, c)

    def _by_thread(self, kernel: Kernel, threads: int, argument: ctypes.Structure) -> None:
        self._driver.launch(kernel, _ceil(threads, kernel.threads), argument)

    def _scan_kernel(self, s: abi.Scan, packed: bool = False) -> Kernel:
        if _in_lanes(s):
            return catalogue.lane_scan(_direction(s), packed, s.dtype)
        direction = _direction(s)
        kernels = {tile: catalogue.tile_scan(direction, tile, s.dtype) for tile in catalogue.TILES[direction]}
        fitting = [tile for tile, kernel in kernels.items() if kernel.shared_bytes <= self._driver.most_shared]
        # The larger tile wins once the states fill more than half of it.
        large = catalogue.usual_tile(direction, True)
        usual = catalogue.usual_tile(direction, 2 * s.states > kernels[large].states and large in fitting)
        # A size that is squared narrows the reach of a table's entry along it.
        sizes = s.batch * s.groups * s.channels, s.length, s.states**2
        return kernels[self._choose(f"scan {direction} tile", fitting, usual, s, sizes)]

    def _segments(self, s: abi.Scan, warps: int) -> int:
        schedulers = _SCHEDULERS * self._driver.processors
        usual, sizes = _usual_cut(warps, schedulers), (warps**2, s.length, s.states)
        cut = self._choose(f"scan {_direction(s)} segments", _BUSY_WARPS, usual, s, sizes)
        return max(1, _ceil(_BUSY_WARPS[cut] * schedulers, max(warps, 1)))

    def _choose(self, decision: str, candidates: Iterable[str], usual: str, s: abi.Scan, sizes: tuple[int, ...]) -> str:
        if self._device is None:
            return usual
        return tuning.choose(decision, candidates, usual, self._device, abi.DTYPES[s.dtype], sizes)

    def _scan_blocks(self, s: abi.Scan, kernel: Kernel) -> int:
        """A backward tile's block takes task after task, and reuses its checkpoints."""
        tasks = _tasks(s, kernel)
        return min(tasks, self._driver.resident(kernel)) if s.backward and not _in_lanes(s) else tasks


def open_gpu(device: torch.device) -> Launches:
    """Raises OSError or RuntimeError if NVRTC or the driver is missing, or cannot make code that this GPU loads."""
    compiler.version()
    driver = Driver(ctypes.CDLL("libcuda.so.1"), device.index, compiler.machine_code)
    driver.resident(catalogue.CONV_STEP)
    return Launches(driver, device)
