import os
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

from ckpd_fast.ops.bridges import abi, libraries
from ckpd_fast.ops.cuda.launches import Launches
from tests.csrc import host_build

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# tests/csrc sets these, to run the same tests on builds under ASan and UBSan.
CPU_BUILD, HOST_BUILD = os.environ.get("CKPD_TEST_CPU_BUILD"), os.environ.get("CKPD_TEST_HOST_BUILD")
BUILDS = [*abi.INSTRUCTION_SETS, "host" if HOST_BUILD else pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=BUILDS)
def native(request, monkeypatch):
    """Points `backend="native"` at each build of the kernels in turn, and gives the device that it runs on."""
    cpu = torch.device("cpu")
    if request.param == "cuda":
        return torch.device("cuda")
    if request.param == "host":
        library = libraries.Library(Launches(host_build.driver(HOST_BUILD)).call, cpu, abi.DTYPES)
    else:
        best = libraries.load(CPU_BUILD, cpu) if CPU_BUILD else libraries.library(cpu)
        library = replace(best, isa=abi.INSTRUCTION_SETS.index(request.param))
        if library.isa > best.isa:
            pytest.skip(f"this processor, or PyTorch here, lacks {request.param}")
    monkeypatch.setattr(libraries, "_open", lambda device: library)
    return cpu


@pytest.fixture(params=[pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hardware]), "cpu"])
def triton_device(request):
    """A GPU, or else the CPU, where Triton's interpreter runs."""
    pytest.importorskip("triton")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU in this process")
    return torch.device(request.param)
