"""From a kernel's source to machine code, by NVRTC, through a cache on disk."""

import ctypes
import hashlib
import os
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from ckpd_fast.files import replacing

_PACKAGE = Path(__file__).parents[2]
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


@cache
def _nvrtc() -> ctypes.CDLL:
    """Importing torch has loaded it, so the bare name is found."""
    if not torch.version.cuda:
        raise OSError("this build of PyTorch has no NVRTC")
    library = ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.split('.')[0]}")
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_nvrtc(), f"nvrtc{name}")(*arguments):
        raise RuntimeError(f"nvrtc{name} failed with {_nvrtc().nvrtcGetErrorString(status).decode()}")


def _fetch(program: c_void_p, part: str) -> bytes:
    size = c_size_t()
    _call(f"Get{part}Size", program, byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"Get{part}", program, content)
    return content.raw


def version() -> str:
    major, minor = c_int(), c_int()
    _call("Version", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _compile(source: str, options: list[str]) -> bytes:
    program, flags = c_void_p(), [os.fsencode(option) for option in (*options, f"--include-path={SOURCES}")]
    _call("CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        _call("CompileProgram", program, len(flags), (c_char_p * len(flags))(*flags))
        return _fetch(program, "CUBIN")
    except RuntimeError as error:
        raise RuntimeError(f"{error}: {_fetch(program, 'ProgramLog')[:-1].decode(errors='replace')}") from None
    finally:
        _call("DestroyProgram", byref(program))


def machine_code(source: str, architecture: int) -> bytes:
    """The cubin for sm_`architecture`. Raises OSError without NVRTC, and RuntimeError with the compiler's message."""
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--ftz=true", "-default-device"]
    headers = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("cuda/*")])]
    key = hashlib.sha256(repr((version(), options, source, headers)).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ckpd_fast" / f"{key}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    code = _compile(source, options)
    # A home that cannot be written to only costs the next process this compilation again.
    with suppress(OSError), replacing(path) as temporary:
        temporary.write_bytes(code)
    return code
