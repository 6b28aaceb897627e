"""Finds, loads and calls the libraries built from `csrc/`."""

import ctypes
import functools
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path

import torch

from ckpd_fast.ops.bridges import abi

NATIVE = "native"
MAX_AXIS = 2**30  # the kernels count steps, channels and states in 32 bits; offsets have 64
_COMPILERS = {"cpu": "C++ compiler", "cuda": "nvcc"}


@dataclass(frozen=True)
class Library:
    """A loaded library, bound to the device that it runs on."""

    handle: ctypes.CDLL
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    isa: int = 0

    def place(self) -> abi.Place:
        if self.device.type == "cuda":
            return abi.Place(device=self.device.index, stream=torch.cuda.current_stream(self.device).cuda_stream)
        return abi.Place(threads=torch.get_num_threads(), isa=self.isa)

    def attempt(self, function: str, argument: ctypes.Structure) -> str | None:
        """Call a function of `ckpd.h`, and return its error message if it fails."""
        entry = getattr(self.handle, function)
        entry.restype = ctypes.c_char_p
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            error = entry(ctypes.byref(argument))
        return error.decode() if error else None

    def call(self, function: str, argument: ctypes.Structure) -> None:
        if error := self.attempt(function, argument):
            raise RuntimeError(f"{function} failed on {self.device}: {error}")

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
    """Open a library with the best instruction set that runs here. Raises OSError if it cannot run on `device`."""
    handle = ctypes.CDLL(str(path))
    if not hasattr(handle, "ckpd_abi_version") or handle.ckpd_abi_version() != abi.VERSION:
        raise OSError(f"{path} comes from another version of ckpd_fast; reinstall the package")
    dtypes = abi.DTYPES if device.type == "cuda" else abi.DTYPES[:1]
    for isa in reversed(range(len(abi.INSTRUCTION_SETS) if device.type == "cpu" else 1)):
        library = Library(handle, device, dtypes, isa)
        if not (error := library.attempt("ckpd_check", library.place())):
            return library
    raise OSError(error)


def locate(device_type: str) -> Path | None:
    """The installed library for `"cpu"` or `"cuda"`, if it was built."""
    # After an editable install the sources are in the checkout, but the libraries are in site-packages.
    installed = (Path(str(found.locate_file("ckpd_fast"))) for found in distributions(name="ckpd_fast"))
    folders = chain([Path(__file__).parents[2]], installed)
    return next((path for folder in folders if (path := folder / "lib" / f"libckpd_{device_type}.so").is_file()), None)


@functools.cache
def _open(device: torch.device) -> Library | str:
    if device.type not in _COMPILERS:
        return f"there is no native code for {device.type} devices"
    path = locate(device.type)
    try:
        if path is not None:
            return load(path, device)
        reason = f"the {device.type} library was not built: no {_COMPILERS[device.type]} was found at install time"
    except OSError as error:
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
