"""The ops' native tests again, on the C++ and on a host build of the real CUDA source, both under ASan and UBSan."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES, SHIM = ROOT / "csrc", Path(__file__).parent / "host"
FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++") and shutil.which("cmake")),
    reason="needs g++ and cmake on x86-64 Linux",
)


def build(folder):
    options = ["-DCKPD_CUDA=OFF", "-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_CXX_FLAGS={FLAGS}"]
    subprocess.run(["cmake", "-S", SOURCES, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    # Kernels read pairs of floats as one value, as nvcc allows.
    host = [*FLAGS.split(), "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{SHIM}", "-x", "c++"]
    subprocess.run(["g++", *host, *sorted((SOURCES / "cuda").glob("*.cu")), "-o", folder / "host.so"], check=True)


def test_native_tests_pass_under_the_sanitizers(cache):
    files = sorted(path for path in (*SOURCES.rglob("*"), *SHIM.iterdir(), Path(__file__)) if path.is_file())
    folder = cache.mkdir("sanitized-" + hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12])
    if not (folder / "host.so").exists():
        build(folder)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
        "CKPD_TEST_CPU_BUILD": str(folder / "libckpd_cpu.so"),
        "CKPD_TEST_HOST_BUILD": str(folder / "host.so"),
    }
    tests = [f"tests/ops/test_{name}.py" for name in ("scan", "conv", "carried_states", "covariance")]
    command = [sys.executable, "-m", "pytest", "-vs", "-p", "no:cacheprovider", "-k", "test_native", *tests]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-6000:]
    assert "[host]" in run.stdout and "[portable]" in run.stdout
