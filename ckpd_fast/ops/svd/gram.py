"""Singular values and the extreme singular vectors, through one batch of symmetric eigenproblems.

All functions take finite matrices that share a device and a short side n, and compute in float64. Each waits for a GPU
a fixed number of times, however many matrices it has. Small factorisations go to the CPU, which is quicker at them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.ops.svd import correcting
from ckpd_fast.ops.svd.eigh import Eigenproblems, eigenvalues
from ckpd_fast.ops.svd.reference import Left, Triplet, direct_triplet
from ckpd_fast.ops.svd.refining import RESOLVED, resolve
from ckpd_fast.ops.svd.squaring import as_wide, is_tall, lower_grams, product, times_thin
from ckpd_fast.runtime import download, upload

Batch = Tensor | Sequence[Tensor]

# The most that a long-side vector may lean on components that were not asked for.
_LEAK = 1e-5


def singular_values(matrices: Sequence[Tensor]) -> list[Tensor]:
    """All singular values of each matrix: (n,) float64 on the CPU, descending."""
    grams = lower_grams(matrices)
    return resolve(matrices, grams, eigenvalues(grams))


def smallest_triplets(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[Triplet]:
    """For each (m, k) matrix and its rank r: U (m, r), S (r,) descending and Vh (r, k) of the r smallest components."""
    return _smallest(matrices, ranks, *torch.linalg.eigh(lower_grams(matrices).mT, "U"))


def left(matrices: Sequence[Tensor], ranks: Sequence[int], largest: bool) -> list[Left]:
    """For each (m, k) matrix and its rank r: U (m, r) and S (r,) descending of the r smallest or largest components."""
    return _left(matrices, ranks, largest, Eigenproblems(lower_grams(matrices)))


def values_and_left(matrices: Sequence[Tensor], ranks: Sequence[int], largest: bool) -> list[tuple[Tensor, Left]]:
    """`singular_values` and `left`, from one eigenproblem each."""
    grams = lower_grams(matrices)
    solved = Eigenproblems(grams)
    found = _left(matrices, ranks, largest, solved)
    return list(
        zip(resolve(matrices, grams, solved.values, () if largest else [s for _, s in found]), found, strict=True)
    )


def _left(matrices: Sequence[Tensor], ranks: Sequence[int], largest: bool, solved: Eigenproblems) -> list[Left]:
    """Where the eigenvalues show that squaring lost nothing, the eigenpairs are the answer. The rest get more care."""
    found, doubtful = {}, []
    for i, (matrix, rank) in enumerate(zip(matrices, ranks, strict=True)):
        if _survives_squaring(solved.values[i], rank, largest):
            values, vectors = solved.pairs(i, rank, largest)
            short, s = vectors.flip(1), values.flip(0).sqrt()
            found[i] = product(matrix, short / s) if is_tall(matrix) else short, s
        elif not largest and (corrected := _corrected(matrix, rank, solved, i)):
            found[i] = corrected
        else:
            doubtful.append(i)
    if doubtful:
        parts: Iterator[Any] = ([each[i] for i in doubtful] for each in (matrices, ranks, *solved.whole()))
        triplets = (_largest if largest else _smallest)(*parts)
        found.update((i, (u, s)) for i, (u, s, _) in zip(doubtful, triplets, strict=True))
    return [found[i] for i in range(len(matrices))]


def _corrected(matrix: Tensor, rank: int, solved: Eigenproblems, index: int) -> Left | None:
    if solved.reductions and not is_tall(matrix) and 2 * rank <= len(matrix):
        with suppress(RuntimeError):
            reduction = solved.reductions[index]
            return correcting.smallest_left(matrix, reduction, reduction.vectors(slice(rank)), _LEAK)
    return None


def _survives_squaring(ascending: Tensor, rank: int, largest: bool) -> bool:
    """Rounding the Gram matrix moves a value by ε λ_max, and turns the subspace by that over the gap at its edge."""
    margin = ascending[-rank if largest else 0]
    if not largest and rank < len(ascending):
        margin = margin.minimum(ascending[rank] - ascending[rank - 1])
    return bool(torch.finfo(torch.float64).eps * ascending[-1] < _LEAK * margin)


def _largest(matrices: Sequence[Tensor], ranks: Sequence[int], _: Batch, vectors: Batch) -> list[Triplet]:
    bases = [v[:, -rank:] for v, rank in zip(vectors, ranks, strict=True)]
    longs, cores = zip(*map(_within, matrices, bases), strict=True)
    return [_rotated(*parts) for parts in zip(matrices, bases, longs, download(cores), strict=True)]


def _smallest(matrices: Sequence[Tensor], ranks: Sequence[int], values: Batch, vectors: Batch) -> list[Triplet]:
    """Eigenvectors that are not good enough are polished once. Those that still are not need a full SVD."""
    bases = {i: vectors[i][:, :rank] for i, rank in enumerate(ranks)}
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
    return torch.linalg.qr(times_thin(as_wide(matrix).T, basis))


def _leak(matrix: Tensor, basis: Tensor, long: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """The largest part of any of `long`'s columns that lies along the other components; infinite if those are lost."""
    rank = long.shape[1]
    if rank == len(values):
        return values.new_zeros(())
    back = times_thin(as_wide(matrix), long)
    parts = vectors[:, rank:].T @ (back - basis @ (basis.T @ back)) / values[rank:, None].sqrt()
    return torch.where(values[rank] > RESOLVED * values[-1], parts.norm(dim=0).max(), torch.inf)


def _polished(matrix: Tensor, rank: int, values: Tensor, vectors: Tensor) -> Tensor:
    """The first `rank` eigenvectors, corrected to first order by a residual that was never rounded as a Gram matrix."""
    wide, basis, others = as_wide(matrix).double(), vectors[:, :rank], vectors[:, rank:]
    coupling, gaps = others.T @ times_thin(wide, times_thin(wide.T, basis)), values[rank:, None] - values[:rank]
    return torch.linalg.qr(basis - others @ torch.where(coupling.abs() < gaps / 4, coupling / gaps, 0)).Q


def _rotated(matrix: Tensor, basis: Tensor, long: Tensor, core: Tensor) -> Triplet:
    left, s, right = (upload(part, basis.device) for part in torch.linalg.svd(core))
    long, short = long @ left, basis @ right.T
    return (long, s, short.T) if is_tall(matrix) else (short, s, long.T)
