"""The CPU kernels' AVX-512, VNNI and AMX builds, with those instructions emulated, under ASan.

This shows their indexing and arithmetic on a processor that lacks them. One that has them runs the real builds too.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.csrc import host_build

ROOT = Path(__file__).parents[2]
FLAGS = ["-std=c++17", "-O1", "-mavx2", "-mfma", "-fPIC", "-fsanitize=address", "-Wno-psabi", "-DCKPD_X86"]
INT8 = {"avx2": "", "avx_vnni": "AVX_VNNI", "avx512_vnni": "AVX512 AVX512_VNNI", "amx": "AVX512 AMX"}
FLOAT = ["blocks/attention.cpp", "blocks/pointwise.cpp", "spectrum/reduction.cpp"]
ENTRY = """
#include "int8/entry.cpp"
#include "blocks/entry.cpp"
#include "spectrum/entry.cpp"
int ckpd_abi_version() { return CKPD_ABI_VERSION; }
const char* ckpd_check(const ckpd_place*) { return nullptr; }
"""
PYTEST = """
import sys, pytest, torch
torch.backends.cpu.get_cpu_capability = lambda: "AVX512"
sys.exit(pytest.main())
"""
# The portable kernels are not built, so their name stands for another set's.
ONLY_WIDE = ["-Dportable=avx512", *(f"-DCKPD_INT8_{name}" for name in INT8)]

pytestmark = pytest.mark.skipif(
    not host_build.POSSIBLE or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs g++ and AVX2 on x86-64 Linux",
)


def test_native_tests_pass_on_the_emulated_instruction_sets(tmp_path):
    sources, entry = ROOT / "csrc/cpu", tmp_path / "entry.cpp"
    entry.write_text(ENTRY)
    units = [(entry, [f"-I{sources}", *ONLY_WIDE])]
    for name, sets in INT8.items():
        units.append((sources / "int8/kernels.cpp", [f"-DCKPD_ISA={name}", *(f"-DEMULATE_{s}" for s in sets.split())]))
    units += [(sources / name, ["-DCKPD_ISA=avx512", "-DEMULATE_AVX512"]) for name in FLOAT]
    units += [(sources / name, ["-DCKPD_ISA=avx2"]) for name in FLOAT]

    def compiled(number):
        (source, flags), out = units[number], tmp_path / f"{number}.o"
        subprocess.run(
            ["g++", *FLAGS, *flags, "-include", host_build.SHIM / "wide.h", "-c", source, "-o", out], check=True
        )
        return out

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, range(len(units))))
    subprocess.run(["g++", *FLAGS, "-shared", *objects, "-o", library := tmp_path / "wide.so"], check=True)

    asan = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        "LD_PRELOAD": f"{asan} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "CKPD_TEST_CPU_BUILD": str(library),
    }
    tests = ["tests/ops/test_int8.py", "tests/ops/test_blocks.py", "tests/ops/svd/test_eigenvalues.py"]
    chosen = "test_native and (vnni or amx or avx512)"
    command = [sys.executable, "-c", PYTEST, "-v", "-p", "no:cacheprovider", "-k", chosen, *tests]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0 and "SKIPPED" not in run.stdout, run.stdout[-6000:] + run.stderr[-6000:]
    assert all(f"[{name}]" in run.stdout for name in ("avx_vnni", "avx512_vnni", "amx", "avx512"))
