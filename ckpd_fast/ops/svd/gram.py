"""Singular values and the smallest singular vectors, through one batch of symmetric eigenproblems.

All functions take finite matrices that share a device and a short side n, and compute in float64.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckpd_fast.ops.svd.eigh import eigh
from ckpd_fast.ops.svd.reference import Triplet, direct_triplet
from ckpd_fast.ops.svd.squaring import as_wide, is_tall, lower_grams

# A Gram eigenvalue has an absolute error near 1e-16 λ_max. Below this share of λ_max, under four digits are left.
_RESOLVED = 1e-12
# A long-side vector has an error near 1e-16 σ_max² / (σ_min σ_next), where σ_next is the first value not asked for.
_VECTORS_RESOLVED = 1e-11
_REFINE_STEPS = 4
_REFINE_GAP = 25.0


def singular_values(matrices: Sequence[Tensor]) -> list[Tensor]:
    """All singular values of each matrix: (n,) float64 on the CPU, descending."""
    grams = lower_grams(matrices)
    eigenvalues = eigh(grams, vectors=False)[0].cpu().clamp_min(0)
    return [_resolve(*problem).flip(0) for problem in zip(matrices, grams, eigenvalues, strict=True)]


def _resolve(matrix: Tensor, gram: Tensor, eigenvalues: Tensor) -> Tensor:
    """Ascending singular values, with those that squaring has drowned recomputed from the matrix itself."""
    values = eigenvalues.sqrt()
    floor = _RESOLVED * float(eigenvalues[-1])
    lost = int((eigenvalues < floor).sum())
    if lost == 0:
        return values
    # Inverse iteration finds the subspace of the lost values. The block ends where the spectrum has risen enough for a
    # few steps to converge, and the shift keeps the Cholesky factor real.
    shift = floor / 100
    block = int((eigenvalues < _REFINE_GAP * floor).sum()) + 4
    factor, failed = torch.linalg.cholesky_ex(gram.diagonal_scatter(gram.diagonal() + shift))
    if 2 * block > len(values) or failed:
        return torch.linalg.svdvals(matrix.double()).cpu().flip(0)
    basis = torch.randn(len(values), block, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    basis = basis.to(gram.device)
    for _ in range(_REFINE_STEPS):
        basis = torch.linalg.qr(torch.cholesky_solve(basis, factor)).Q
    values[:lost] = torch.linalg.svdvals(as_wide(matrix).double().T @ basis).cpu().flip(0)[:lost]
    return values.sort().values


def smallest_triplets(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[Triplet]:
    """For each (m, k) matrix and its rank r: U (m, r), S (r,) descending and Vh (r, k) of the r smallest components."""
    eigenvalues, eigenvectors = eigh(lower_grams(matrices), vectors=True)
    spectra = eigenvalues.cpu().clamp_min(0).sqrt()
    return [_triplet(*problem) for problem in zip(matrices, ranks, spectra, eigenvectors, strict=True)]


def largest_left(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """For each (m, k) matrix and its rank r: U (m, r) and S (r,) descending of the r largest components."""
    found = []
    for matrix, rank, vectors in zip(matrices, ranks, eigh(lower_grams(matrices), vectors=True)[1], strict=True):
        long, s, rotation = torch.linalg.svd(as_wide(matrix).double().T @ vectors[:, -rank:], full_matrices=False)
        found.append((long if is_tall(matrix) else vectors[:, -rank:] @ rotation.T, s))
    return found


def _triplet(matrix: Tensor, rank: int, ascending: Tensor, eigenvectors: Tensor) -> Triplet:
    following = ascending[min(rank, len(ascending) - 1)]
    floor = _VECTORS_RESOLVED * ascending[-1] ** 2
    if ascending[0] * following <= floor:
        return direct_triplet(matrix, rank)
    # The thin SVD of the matrix within the subspace gives the other side, and values that were never squared.
    basis = eigenvectors[:, :rank]
    long, s, rotation = torch.linalg.svd(as_wide(matrix).double().T @ basis, full_matrices=False)
    # Squaring lifts a zero to about 1e-8 σ_max, so only now can the least value be trusted.
    if float(s[-1]) * following <= floor:
        return direct_triplet(matrix, rank)
    short = basis @ rotation.T
    return (long, s, short.T) if is_tall(matrix) else (short, s, long.T)
