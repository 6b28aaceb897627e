import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from ckpd_fast.ops import selfcheck
from ckpd_fast.ops.svd import eigh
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
def test_a_failure_is_reported_and_the_result_is_still_right(monkeypatch):
    def failing(*_):
        raise eigh.SolverError("cusolverDnXsyevBatched failed with status 7")

    monkeypatch.setattr(eigh, "needs_solver", lambda: True)
    monkeypatch.setattr(eigh, "batched_solver", lambda _: failing)
    grams = torch.eye(3, dtype=torch.float64, device="cuda").repeat(2, 1, 1)
    with pytest.warns(RuntimeWarning, match="status 7"):
        assert eigh.eigh(grams, False)[0].tolist() == [[1, 1, 1]] * 2
    checks = list(selfcheck.check_all("batched_svd", grams.device))
    assert all(("status 7" in check.detail) == (not check.passed) == (check.backend == "gram") for check in checks)


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_real_solver():
    solver = batched_solver(torch.device("cuda", torch.cuda.current_device()))
    assert solver is not None
    check(solver, "cuda", torch.cuda.current_stream().cuda_stream)
