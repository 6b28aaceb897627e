import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from ckpd_fast.ops.svd.eigh import BatchedSolver, batched_solver

STREAM = 1 << 40


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    headers = list(Path(sysconfig.get_path("purelib"), "nvidia").glob("*/include"))
    if not (shutil.which("nvcc") and any((folder / "cusolverDn.h").exists() for folder in headers)):
        pytest.skip("needs nvcc, and the headers that come with a CUDA build of torch")
    library, source = tmp_path_factory.mktemp("cusolver") / "mock.so", Path(__file__).with_name("mock_cusolver.cpp")
    includes = [f"-Xcompiler=-idirafter,{folder}" for folder in headers]
    subprocess.run(
        ["nvcc", "-shared", "-Xcompiler=-fPIC", "-cudart=none", *includes, source, "-o", library], check=True
    )
    return BatchedSolver(ctypes.CDLL(str(library)))


def check(solver, device, stream):
    factors = torch.randn(3, 6, 9, dtype=torch.float64, device=device)
    grams = factors @ factors.mT
    lower = grams.tril()
    values, vectors = solver(lower, True, stream)
    torch.testing.assert_close(values, torch.linalg.eigvalsh(grams))
    torch.testing.assert_close(grams @ vectors, vectors * values[:, None])
    torch.testing.assert_close(solver(lower, False, stream)[0], values)
    assert torch.equal(lower, grams.tril())


def test_the_binding_matches_the_header(mock):
    check(mock, "cpu", STREAM)


def test_failures_are_raised(mock):
    with pytest.raises(RuntimeError, match="did not converge"):
        mock(torch.full((2, 3, 3), torch.nan).double(), False, STREAM)
    with pytest.raises(RuntimeError, match="cusolverDnSetStream failed with status 3"):
        mock(torch.ones(2, 3, 3).double(), False, 0)


@pytest.mark.gpu
def test_the_real_solver():
    solver = batched_solver(torch.device("cuda", torch.cuda.current_device()))
    assert solver is not None
    check(solver, "cuda", torch.cuda.current_stream().cuda_stream)
