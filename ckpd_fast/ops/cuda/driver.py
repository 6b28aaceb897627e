"""Loads and launches kernels through CUDA's driver, in the context that PyTorch uses.

The library is an argument, so that the tests can run this code on a stand-in for the driver. `cuda-bindings` takes
the process's own `libcuda`, which a stand-in cannot replace once PyTorch has loaded it.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from ckpd_fast.ops.cuda.catalogue import Kernel

MAX_BLOCKS = 2**31 - 1
# From cuda.h.
_PROCESSORS, _MAJOR, _MINOR, _MOST_SHARED = 16, 75, 76, 97
_DYNAMIC_SHARED = 8


class Driver:
    def __init__(self, library: ctypes.CDLL, index: int, compile: Callable[[str, int], bytes]) -> None:
        self._library, self._compile, self._lock = library, compile, threading.Lock()
        self._device, self._context = c_int(), c_void_p()
        self._loaded: dict[str, tuple[c_void_p, int]] = {}
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.processors, self.most_shared = self._attribute(_PROCESSORS), self._attribute(_MOST_SHARED)
        self.architecture = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)

    def resident(self, kernel: Kernel) -> int:
        """How many of its blocks the whole GPU runs at once."""
        return self._load(kernel)[1] * self.processors

    def launch(self, kernel: Kernel, blocks: int, argument: ctypes.Structure) -> None:
        """On the stream that `argument` names. The driver copies it, so it may change afterwards."""
        if blocks > MAX_BLOCKS:
            raise RuntimeError(f"{kernel.name}: {blocks} blocks are too many for one launch")
        function, arguments = self._load(kernel)[0], (c_void_p * 1)(ctypes.addressof(argument))
        shape = blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes
        with self._current():
            self._call("cuLaunchKernel", function, *shape, c_void_p(argument.place.stream), arguments, None)

    def _load(self, kernel: Kernel) -> tuple[c_void_p, int]:
        with self._lock:
            if kernel.name not in self._loaded:
                code = self._compile(kernel.source(), self.architecture)
                module, function, blocks = c_void_p(), c_void_p(), c_int()
                with self._current():
                    self._call("cuModuleLoadData", byref(module), code)
                    self._call("cuModuleGetFunction", byref(function), module, kernel.name.encode())
                    self._call("cuFuncSetAttribute", function, _DYNAMIC_SHARED, kernel.shared_bytes)
                    shape = kernel.threads, c_size_t(kernel.shared_bytes)
                    self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(blocks), function, *shape)
                self._loaded[kernel.name] = function, blocks.value
            return self._loaded[kernel.name]

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Autograd's threads may have no context yet, and the caller's may be another GPU's."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _attribute(self, attribute: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p(b"an unknown error")
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name} failed with status {status}: {(text.value or b'').decode()}")
