"""From a kernel's source to machine code, by NVRTC, through a cache on disk."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckpd_fast.files import replacing
from ckpd_fast.ops.machine import cache_folder

_PACKAGE = Path(__file__).parents[2]
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


def _call(name: str, *arguments: object) -> list[Any]:
    """The results of an NVRTC function. PyTorch's CUDA builds bring both the library and `cuda-bindings`."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise OSError(f"NVRTC needs the package cuda-bindings ({error})") from error
    status, *results = getattr(nvrtc, f"nvrtc{name}")(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"nvrtc{name} failed with {status.name}")
    return results


def _fetch(program: object, part: str) -> bytes:
    content = bytearray(*_call(f"Get{part}Size", program))
    _call(f"Get{part}", program, content)
    return bytes(content)


def version() -> str:
    return "{}.{}".format(*_call("Version"))


def _compile(source: str, options: list[str]) -> bytes:
    flags = [os.fsencode(option) for option in (*options, f"--include-path={SOURCES}")]
    (program,) = _call("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        _call("CompileProgram", program, len(flags), flags)
        return _fetch(program, "CUBIN")
    except RuntimeError as error:
        raise RuntimeError(f"{error}: {_fetch(program, 'ProgramLog')[:-1].decode(errors='replace')}") from None
    finally:
        _call("DestroyProgram", program)


def machine_code(source: str, architecture: int) -> bytes:
    """The cubin for sm_`architecture`. Raises OSError without NVRTC, and RuntimeError with the compiler's message."""
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--ftz=true", "-default-device"]
    headers = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("cuda/*")])]
    key = hashlib.sha256(repr((version(), options, source, headers)).encode()).hexdigest()
    path = cache_folder() / f"{key}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    code = _compile(source, options)
    # A home that cannot be written to only costs the next process this compilation again.
    with suppress(OSError), replacing(path) as temporary:
        temporary.write_bytes(code)
    return code
