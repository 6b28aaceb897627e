"""Our eigenvalue kernels against LAPACK, and the leading eigenpairs by products."""

import pytest
import torch

from ckpd_fast.ops.bridges.abi import INSTRUCTION_SETS
from ckpd_fast.ops.svd import leading_eigenpairs
from ckpd_fast.ops.svd import native as cpu_kernel


def symmetric(values):
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    matrix = basis * values.double() @ basis.T
    return (matrix + matrix.T) / 2


def hard_matrices(side):
    graded, places = torch.logspace(0, -20, side).double(), torch.arange(side)
    spectra = torch.rand(side), graded, torch.ones(side), places % 2, places == 0, torch.zeros(side)
    dense = [symmetric(values) for values in spectra]
    scaled = dense[0] * graded.sqrt() * graded.sqrt()[:, None]
    return torch.stack([*dense, graded.diag(), scaled, scaled.flip(0, 1), 1e120 * dense[0], 1e-120 * dense[0]])


def assert_eigenvalues(found, matrices):
    exact = torch.linalg.eigvalsh(matrices)
    assert ((found.cpu() - exact).abs() <= 2e-14 * exact[:, -1:]).all()


@pytest.mark.parametrize("native", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("side", [1, 2, 7, 8, 9, 64, 101])
def test_native_reads_the_lower_triangle_alone(native, side):
    matrices = hard_matrices(side)
    assert_eigenvalues(cpu_kernel.eigenvalues(matrices.tril() + torch.ones(side, side).triu(1)), matrices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("repeats", [1, 4])
def test_leading_eigenpairs_of_a_decaying_spectrum(device, dtype, repeats):
    exact = (torch.arange(1.0, 1 + 200 // repeats) ** -2).repeat_interleave(repeats)
    matrix = symmetric(exact).to(device, dtype)
    values, vectors = leading_eigenpairs(matrix.matmul, matrix, 8)
    torch.testing.assert_close(values.cpu().float(), exact[:8].flip(0), rtol=1e-4, atol=0)
    assert ((matrix @ vectors - vectors * values).norm(dim=0) < 2e-4 * values).all()


def test_leading_eigenpairs_gives_way_where_it_would_be_slow():
    flat = symmetric(torch.linspace(1, 2, 200))
    assert leading_eigenpairs(flat.matmul, flat, 8) is None and leading_eigenpairs(None, flat, 50) is None
