"""Opens the native code of `csrc/` for a device, and calls it."""

import ctypes
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path

import torch

from ckpd_fast.ops.bridges import abi
from ckpd_fast.ops.cuda import open_gpu

NATIVE = "native"
MAX_AXIS = 2**30  # the kernels count steps, channels and states in 32 bits; offsets have 64


@dataclass(frozen=True)
class Library:
    """The functions of `ckpd.h`, bound to the device that they run on."""

    call: Callable[[str, ctypes.Structure], None]
    """Calls one by its name. Raises RuntimeError if it fails."""
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    isa: int = 0

    def place(self) -> abi.Place:
        if self.device.type == "cuda":
            return abi.Place(device=self.device.index, stream=torch.cuda.current_stream(self.device).cuda_stream)
        return abi.Place(threads=torch.get_num_threads(), isa=self.isa)

    def attach(
        self, call: ctypes.Structure, views: Mapping[str, torch.Tensor], dense: Mapping[str, torch.Tensor]
    ) -> None:
        """Point a call's fields at tensors, which the caller keeps alive."""
        for name, tensor in views.items():
            # An axis of size 1 may be broadcast, as the group axis is over a grid's four orders.
            strides = (0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            setattr(call, name, abi.View(tensor.data_ptr(), *strides))
        for name, tensor in dense.items():
            if tensor.dtype != torch.float32 or not tensor.is_contiguous() or tensor.data_ptr() % 64:
                raise ValueError(f"{name}: native code needs a dense, aligned float32 tensor")
            setattr(call, name, tensor.data_ptr())


def load(path: Path, device: torch.device) -> Library:
    """Open the CPU library, with the best instruction set that PyTorch uses here. Raises OSError if it cannot run."""
    handle = ctypes.CDLL(str(path))
    if not hasattr(handle, "ckpd_abi_version") or handle.ckpd_abi_version() != abi.VERSION:
        raise OSError(f"{path} comes from another version of ckpd_fast; reinstall the package")

    def attempt(function: str, argument: ctypes.Structure) -> bytes | None:
        entry = getattr(handle, function)
        entry.restype = ctypes.c_char_p
        return entry(ctypes.byref(argument))

    def call(function: str, argument: ctypes.Structure) -> None:
        if error := attempt(function, argument):
            raise RuntimeError(f"{function} failed: {error.decode()}")

    best = {"AVX512": 2, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 0)
    isa = next(isa for isa in range(best, -1, -1) if not attempt("ckpd_check", abi.Place(isa=isa)))
    return Library(call, device, abi.DTYPES[:1], isa)


def locate() -> Path | None:
    """The installed CPU library, if it was built."""
    # After an editable install the sources are in the checkout, but the library is in site-packages.
    installed = (Path(str(found.locate_file("ckpd_fast"))) for found in distributions(name="ckpd_fast"))
    folders = chain([Path(__file__).parents[2]], installed)
    return next((path for folder in folders if (path := folder / "lib/libckpd_cpu.so").is_file()), None)


def threading_of(path: Path) -> str:
    """How the CPU library uses several cores."""
    try:
        shared = hasattr(ctypes.CDLL(str(path)), "omp_get_thread_num")
    except OSError as error:
        return f"it does not load: {error}"
    return "PyTorch's, by OpenMP" if shared else "its own, since it was built without OpenMP"


@functools.cache
def _open(device: torch.device) -> Library | str:
    if device.type not in ("cpu", "cuda"):
        return f"there is no native code for {device.type} devices"
    try:
        if device.type == "cuda":
            return Library(open_gpu(device).call, device, abi.DTYPES)
        if path := locate():
            return load(path, device)
        reason = "the cpu library was not built: no C++ compiler was found at install time"
    except (OSError, RuntimeError) as error:
        reason = f"the {device.type} library does not load: {error}"
    warnings.warn(
        f"ckpd_fast runs without its native kernels, more slowly, because {reason}", RuntimeWarning, stacklevel=2
    )
    return reason


def refusal(*tensors: torch.Tensor) -> str | None:
    """Why native code cannot take these tensors, which share a device; None if it can."""
    if any(tensor.dtype not in abi.DTYPES for tensor in tensors):
        return "it takes float32, float16 and bfloat16 only"
    if any(size > MAX_AXIS for tensor in tensors for size in tensor.shape):
        return f"it takes at most {MAX_AXIS} elements along each axis"
    opened = _open(tensors[0].device)
    return opened if isinstance(opened, str) else None


def library(device: torch.device) -> Library:
    opened = _open(device)
    if isinstance(opened, str):
        raise RuntimeError(opened)
    return opened
