"""The ops' native tests again, on the C++ and on a host build of the real CUDA source, both under ASan and UBSan."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.csrc import host_build

ROOT = Path(__file__).parents[2]
FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"

pytestmark = pytest.mark.skipif(
    not (host_build.POSSIBLE and shutil.which("cmake")), reason="needs g++, cmake and Triton on x86-64 Linux"
)


def test_native_tests_pass_under_the_sanitizers(cache):
    folder = host_build.folder_in(cache, FLAGS)
    with ThreadPoolExecutor(1) as beside:
        on_host = beside.submit(host_build.build, folder, FLAGS)
        options = ["-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_CXX_FLAGS={FLAGS}"]
        subprocess.run(["cmake", "-S", ROOT / "csrc", "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
        "CKPD_TEST_CPU_BUILD": str(folder / "libckpd_cpu.so"),
        "CKPD_TEST_HOST_BUILD": str(on_host.result()),
    }
    names = "scan", "conv", "carried_states", "covariance", "int8", "blocks"
    tests = [*(f"tests/ops/test_{name}.py" for name in names), "tests/ops/svd/test_eigenvalues.py"]
    command = [sys.executable, "-m", "pytest", "-vs", "-p", "no:cacheprovider", "-k", "test_native", *tests]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-6000:]
    assert "[host]" in run.stdout and "[portable]" in run.stdout
