"""Singular values and the smallest singular vectors by a loop of float64 SVDs."""

from collections.abc import Sequence

import torch
from torch import Tensor

Triplet = tuple[Tensor, Tensor, Tensor]
Left = tuple[Tensor, Tensor]
"""U and S."""


def singular_values(matrices: Sequence[Tensor]) -> list[Tensor]:
    return [torch.linalg.svdvals(matrix.double()).cpu() for matrix in matrices]


def smallest_triplets(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[Triplet]:
    return [direct_triplet(matrix, rank) for matrix, rank in zip(matrices, ranks, strict=True)]


def left(matrices: Sequence[Tensor], ranks: Sequence[int], largest: bool) -> list[Left]:
    if not largest:
        return [(u, s) for u, s, _ in smallest_triplets(matrices, ranks)]
    results = (torch.linalg.svd(matrix.double(), full_matrices=False) for matrix in matrices)
    return [(u[:, :rank].clone(), s[:rank].clone()) for (u, s, _), rank in zip(results, ranks, strict=True)]


def values_and_left(matrices: Sequence[Tensor], ranks: Sequence[int], largest: bool) -> list[tuple[Tensor, Left]]:
    return list(zip(singular_values(matrices), left(matrices, ranks, largest), strict=True))


def direct_triplet(matrix: Tensor, rank: int) -> Triplet:
    """U, S and Vh of the `rank` smallest components, from a full SVD: slow, and right at any condition number."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    return u[:, -rank:].clone(), s[-rank:].clone(), vh[-rank:].clone()
