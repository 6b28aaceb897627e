"""The tests marked `gpu`, on the simulated device. What they count is no result from a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.csrc import host_build


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the real one")
@pytest.mark.skipif(not (host_build.POSSIBLE and torch.version.cuda), reason="needs g++, and a CUDA build of torch")
@pytest.mark.parametrize("folders", [["gpu"], ["adapt", "ops"]], ids=" ".join)
def test_gpu_tests_pass(folders, pytestconfig):
    marks = " and ".join(f"({m})" for m in ("gpu", pytestconfig.getoption("markexpr")) if m)
    # The sanitized host build has the native tests already.
    options = ["-p", "tests.simulated.plugin", "-q", "--tb=short", "-m", marks, "-k", "not test_native"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{folder}" for folder in folders)]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-8000:] + run.stderr[-4000:]
