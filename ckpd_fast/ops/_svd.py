"""The smallest singular components of many matrices."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from ckpd_fast import linalg
from ckpd_fast.ops._backends import REFERENCE, choose

BACKENDS: tuple[str, ...] = ("gram", REFERENCE)
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def reference_values(matrices: Sequence[Tensor]) -> list[Tensor]:
    return [torch.linalg.svdvals(matrix.double()).cpu() for matrix in matrices]


def reference_triplets(matrices: Sequence[Tensor], ranks: Sequence[int]) -> list[linalg.Triplet]:
    return [linalg.direct_triplet(matrix, rank) for matrix, rank in zip(matrices, ranks, strict=True)]


class Solver(NamedTuple):
    """One backend's form of the two functions of `ckpd_fast.linalg`."""

    singular_values: Callable[[Sequence[Tensor]], list[Tensor]]
    smallest_triplets: Callable[[Sequence[Tensor], Sequence[int]], list[linalg.Triplet]]


def pick_solver(backend: str, device: torch.device) -> Solver:
    if choose("batched_svd", backend, device, {"gram": lambda: None}) == REFERENCE:
        return Solver(reference_values, reference_triplets)
    return Solver(linalg.singular_values, linalg.smallest_triplets)


def _result_dtype(matrix: Tensor) -> torch.dtype:
    return torch.promote_types(matrix.dtype, torch.float32)


@torch.library.custom_op("ckpd_fast::batched_svd", mutates_args=())
def _batched_svd(matrices: list[Tensor], rank: int, backend: str) -> list[Tensor]:
    solver = pick_solver(backend, matrices[0].device)
    peaks = torch.stack([matrix.abs().max().double() for matrix in matrices])
    for index, finite in enumerate(peaks.isfinite().tolist()):
        if not finite:
            raise ValueError(f"matrices[{index}]: has NaN or infinite values")
    peaks = torch.where(peaks > 0, peaks, 1.0)

    def solve(indices: list[int]) -> list[linalg.Triplet]:
        # With entries of at most 1, no square overflows or vanishes.
        triplets = solver.smallest_triplets([matrices[i].double() / peaks[i] for i in indices], [rank] * len(indices))
        return [(u, s * peaks[i], vh) for i, (u, s, vh) in zip(indices, triplets, strict=True)]

    triplets = linalg.map_batches(solve, matrices, linalg.DEFAULT_MEMORY_BUDGET)
    return [
        part.to(_result_dtype(matrix), memory_format=torch.contiguous_format, copy=True)
        for matrix, triplet in zip(matrices, triplets, strict=True)
        for part in triplet
    ]


@_batched_svd.register_fake
def _(matrices: list[Tensor], rank: int, backend: str) -> list[Tensor]:
    return [
        matrix.new_empty(shape, dtype=_result_dtype(matrix))
        for matrix in matrices
        for shape in ((matrix.shape[0], rank), (rank,), (rank, matrix.shape[1]))
    ]


def batched_svd(
    matrices: Sequence[Tensor] | Tensor, rank: int, *, backend: str = "auto"
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The `rank` smallest singular components of each matrix: M Vhᵀ = U diag(S). Not differentiable.

    `matrices` are (m, n) in any mix of shapes and floating dtypes, on one device, or one (batch, m, n) tensor. Each
    gives U (m, rank), S (rank,) descending and Vh (rank, n), computed in float64 and returned as float32, or as float64
    for a float64 matrix. Backends: `"gram"` (batched eigenproblems) and `"reference"` (a loop of `torch.linalg.svd`).
    """
    if isinstance(matrices, Tensor) and matrices.ndim != 3:
        raise ValueError(f"matrices: expected a list of matrices or a 3-D tensor, got shape {tuple(matrices.shape)}")
    if isinstance(rank, bool) or not isinstance(rank, Integral):
        raise TypeError(f"rank: expected an integer, got {rank!r}")
    matrices = list(matrices)
    for index, matrix in enumerate(matrices):
        if not isinstance(matrix, Tensor) or matrix.dtype not in _DTYPES:
            got = matrix.dtype if isinstance(matrix, Tensor) else type(matrix).__name__
            raise TypeError(f"matrices[{index}]: expected a real floating-point tensor, got {got}")
        if matrix.ndim != 2:
            raise ValueError(f"matrices[{index}]: expected 2 dimensions, got shape {tuple(matrix.shape)}")
        if matrix.device != matrices[0].device:
            raise ValueError(f"matrices[{index}]: is on {matrix.device}, but matrices[0] is on {matrices[0].device}")
        if not 1 <= rank <= min(matrix.shape):
            raise ValueError(f"rank: expected 1 to {min(matrix.shape)} (matrices[{index}]'s short side), got {rank}")
    parts = _batched_svd([matrix.detach() for matrix in matrices], int(rank), backend) if matrices else []
    return [(parts[index], parts[index + 1], parts[index + 2]) for index in range(0, len(parts), 3)]


def probe(device: torch.device, backend: str) -> float:
    """The relative error of U S Vh on a small fixed batch, against a float64 SVD on the CPU."""
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator) for shape in ((96, 48), (48, 48), (48, 160))]
    results = batched_svd([matrix.to(device) for matrix in matrices], 8, backend=backend)
    errors = []
    for (u, s, vh), (true_u, true_s, true_vh) in zip(results, reference_triplets(matrices, [8] * 3), strict=True):
        expected = true_u * true_s @ true_vh
        errors.append(((u * s).cpu().double() @ vh.cpu().double() - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())
