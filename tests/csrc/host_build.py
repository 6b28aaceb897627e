"""Every CUDA kernel, built for the host behind a stand-in for the driver."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from ckpd_fast.ops.cuda.catalogue import every_kernel
from ckpd_fast.ops.cuda.compiler import SOURCES
from ckpd_fast.ops.cuda.driver import Driver

SHIM, TRITON = Path(__file__).parent / "host", importlib.util.find_spec("triton")
POSSIBLE = bool(sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++") and TRITON)


def source():
    entries = (
        f'{k.source()}extern "C" void run_{k.name}(void* call) {{ {k.name}(*({k.argument}*)call); }}\n'
        for k in every_kernel()
    )
    return '#include "driver.cpp"\n' + "".join(entries)


def folder_in(cache, flags):
    """One for each state of the sources."""
    files = [path.read_bytes() for path in sorted((*SOURCES.rglob("*"), *SHIM.iterdir())) if path.is_file()]
    return cache.mkdir("native-" + hashlib.sha256(repr((flags, source(), files)).encode()).hexdigest()[:12])


def build(folder, flags):
    if not (library := folder / "host.so").exists():
        includes = [f"-I{path}" for path in (SHIM, SOURCES, Path(TRITON.origin).parent / "backends/nvidia/include")]
        # Kernels read several floats as one value, as NVRTC allows.
        options = [*flags.split(), "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wl,-Bsymbolic"]
        subprocess.run(["g++", *options, *includes, "-xc++", "-", "-o", library], input=source().encode(), check=True)
    return library


def driver(library):
    return Driver(ctypes.CDLL(str(library)), 0, lambda *_: os.fsencode(library))
