"""Singular values and the smallest singular vectors, through one batch of symmetric eigenproblems.

All functions take finite matrices that share a device and a short side n, and compute in float64. Each waits for a GPU
a fixed number of times, however many matrices it has. Small factorisations go to the CPU, which is quicker at them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckpd_fast.ops.svd.eigh import eigh
from ckpd_fast.ops.svd.reference import Triplet, direct_triplet
from ckpd_fast.ops.svd.refining import RESOLVED, resolve
from ckpd_fast.ops.svd.squaring import as_wide, is_tall, lower_grams
from ckpd_fast.runtime import download, upload

# The most that a long-side vector may lean on components that were not asked for.
_LEAK = 1e-5


def singular_values(matrices: Sequence[Tensor]) -> list[Tensor]:
    """All singular values of each matrix: (n,) float64 on the CPU, descending."""
    grams = lower_grams(matrices)
    return resolve(matrices, grams, eigh(grams, vectors=False)[0].cpu())


def smallest_triplets(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[Triplet]:
    """For each (m, k) matrix and its rank r: U (m, r), S (r,) descending and Vh (r, k) of the r smallest components."""
    return _smallest(matrices, ranks, *eigh(lower_grams(matrices), vectors=True))


def values_and_smallest(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[tuple[Tensor, Triplet]]:
    """Both of the above, from one eigenproblem each."""
    grams = lower_grams(matrices)
    values, vectors = eigh(grams, vectors=True)
    return list(zip(resolve(matrices, grams, values.cpu()), _smallest(matrices, ranks, values, vectors), strict=True))


def largest_left(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """For each (m, k) matrix and its rank r: U (m, r) and S (r,) descending of the r largest components."""
    bases = [v[:, -rank:] for v, rank in zip(eigh(lower_grams(matrices), vectors=True)[1], ranks, strict=True)]
    longs, cores = zip(*map(_within, matrices, bases), strict=True)
    return [_rotated(*parts)[:2] for parts in zip(matrices, bases, longs, download(cores), strict=True)]


def _smallest(matrices: Sequence[Tensor], ranks: Sequence[int], values: Tensor, vectors: Tensor) -> list[Triplet]:
    """Eigenvectors that are not good enough are polished once. Those that still are not need a full SVD."""
    bases = {i: vectors[i, :, :rank] for i, rank in enumerate(ranks)}
    found = {}
    for polish in (False, True):
        if polish:
            bases = {i: _polished(matrices[i], ranks[i], values[i], vectors[i]) for i in bases if i not in found}
        parts = {i: _within(matrices[i], basis) for i, basis in bases.items()}
        leaks = [_leak(matrices[i], bases[i], long, values[i], vectors[i]) for i, (long, _) in parts.items()]
        host = download([*leaks, *(core for _, core in parts.values())])
        for i, leak, core in zip(parts, host, host[len(parts) :], strict=False):
            if leak <= _LEAK:
                found[i] = _rotated(matrices[i], bases[i], parts[i][0], core)
    return [found.get(i) or direct_triplet(matrices[i], rank) for i, rank in enumerate(ranks)]


def _within(matrix: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix within a subspace of its short side, as Q R. That gives the long side, and values never squared."""
    return torch.linalg.qr(as_wide(matrix).double().T @ basis)


def _leak(matrix: Tensor, basis: Tensor, long: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """The largest part of any of `long`'s columns that lies along the other components; infinite if those are lost."""
    rank = long.shape[1]
    if rank == len(values):
        return values.new_zeros(())
    back = as_wide(matrix).double() @ long
    parts = vectors[:, rank:].T @ (back - basis @ (basis.T @ back)) / values[rank:, None].sqrt()
    return torch.where(values[rank] > RESOLVED * values[-1], parts.norm(dim=0).max(), torch.inf)


def _polished(matrix: Tensor, rank: int, values: Tensor, vectors: Tensor) -> Tensor:
    """The first `rank` eigenvectors, corrected to first order by a residual that was never rounded as a Gram matrix."""
    wide, basis, others = as_wide(matrix).double(), vectors[:, :rank], vectors[:, rank:]
    coupling, gaps = others.T @ (wide @ (wide.T @ basis)), values[rank:, None] - values[:rank]
    return torch.linalg.qr(basis - others @ torch.where(coupling.abs() < gaps / 4, coupling / gaps, 0)).Q


def _rotated(matrix: Tensor, basis: Tensor, long: Tensor, core: Tensor) -> Triplet:
    left, s, right = (upload(part, basis.device) for part in torch.linalg.svd(core))
    long, short = long @ left, basis @ right.T
    return (long, s, short.T) if is_tall(matrix) else (short, s, long.T)
