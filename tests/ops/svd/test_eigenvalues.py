"""Our eigenvalue kernels against LAPACK, and the leading eigenpairs by products."""

import pytest
import torch

from ckpd_fast.ops.bridges.abi import INSTRUCTION_SETS
from ckpd_fast.ops.svd import eigh, largest_by_products
from ckpd_fast.ops.svd.native import Reduction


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


def assert_eigenpairs(matrix, values, vectors):
    assert (matrix @ vectors - vectors * values).abs().max() <= 1e-13 * torch.linalg.matrix_norm(matrix, 2)
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(len(values)).double(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("native", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("side", [1, 2, 7, 8, 9, 64, 101])
def test_native_reads_the_lower_triangle_alone(native, side):
    matrices = hard_matrices(side)
    reductions = [Reduction(matrix.tril() + torch.ones(side, side).triu(1)) for matrix in matrices]
    assert_eigenvalues(torch.stack([reduction.values for reduction in reductions]), matrices)
    for places in (slice(side // 2 + 1), slice(side // 2, None)):
        assert_eigenpairs(matrices[0], reductions[0].values[places], reductions[0].vectors(places))


@pytest.mark.parametrize("largest", [False, True])
def test_vectors_that_do_not_converge_come_from_lapack(largest):
    matrices = hard_matrices(101)
    solved = eigh.Eigenproblems(matrices)
    for index, matrix in enumerate(matrices):
        assert_eigenpairs(matrix, *solved.pairs(index, 34, largest))


@pytest.mark.hardware
def test_triton(triton_device):
    from ckpd_fast.kernels import spectrum

    # The interpreter takes over a second for each small matrix.
    for side in (3, 100, 130, 1025) if triton_device.type == "cuda" else (5,):
        matrices = hard_matrices(side)[:: 1 if triton_device.type == "cuda" else 5]
        assert_eigenvalues(spectrum.eigenvalues(matrices.to(triton_device)), matrices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("repeats", [1, 4])
def test_largest_eigenpairs_of_a_decaying_spectrum(device, dtype, repeats):
    exact = (torch.arange(1.0, 1 + 200 // repeats) ** -2).repeat_interleave(repeats)
    matrix = symmetric(exact).to(device, dtype)
    values, vectors = largest_by_products(matrix.matmul, matrix, 8)
    torch.testing.assert_close(values.cpu().float(), exact[:8].flip(0), rtol=1e-4, atol=0)
    assert ((matrix @ vectors - vectors * values).norm(dim=0) < 2e-4 * values).all()


def test_the_iteration_gives_way_where_it_would_be_slow():
    flat = symmetric(torch.linspace(1, 2, 200))
    assert largest_by_products(flat.matmul, flat, 8) is None and largest_by_products(None, flat, 50) is None
