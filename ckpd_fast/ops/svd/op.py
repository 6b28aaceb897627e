"""The smallest singular components of many matrices."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.ops.backends import REFERENCE, Backend, Op
from ckpd_fast.ops.svd import gram, reference
from ckpd_fast.ops.svd.grouping import DEFAULT_MEMORY_BUDGET, map_batches
from ckpd_fast.ops.tracing import refuse_derivative

SVD: Op[Any] = Op("batched_svd", {"gram": Backend(gram), REFERENCE: Backend(reference)})
"""Each backend has `singular_values`, `smallest_triplets`, `left` and `values_and_left`."""
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def _result_dtype(matrix: Tensor) -> torch.dtype:
    return torch.promote_types(matrix.dtype, torch.float32)


@torch.library.custom_op("ckpd_fast::batched_svd", mutates_args=())
def _batched_svd(matrices: list[Tensor], rank: int, backend: str) -> list[Tensor]:
    solver = SVD.pick(backend, matrices[0])
    peaks = torch.stack([matrix.abs().max().double() for matrix in matrices])
    for index, finite in enumerate(peaks.isfinite().tolist()):
        if not finite:
            raise ValueError(f"matrices[{index}]: has NaN or infinite values")
    peaks = torch.where(peaks > 0, peaks, 1.0)

    def solve(indices: list[int]) -> list[reference.Triplet]:
        # With entries of at most 1, no square overflows or vanishes.
        triplets = solver.smallest_triplets([matrices[i].double() / peaks[i] for i in indices], [rank] * len(indices))
        return [(u, s * peaks[i], vh) for i, (u, s, vh) in zip(indices, triplets, strict=True)]

    triplets = map_batches(solve, matrices, DEFAULT_MEMORY_BUDGET)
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

    Example:
        >>> import torch
        >>> from ckpd_fast import ops
        >>> [(u, s, vh)] = ops.batched_svd([torch.diag(torch.tensor([3.0, 1.0, 2.0]))], rank=2)
        >>> s
        tensor([2., 1.])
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
    refuse_derivative("batched_svd", *matrices)
    parts = _batched_svd([matrix.detach() for matrix in matrices], int(rank), backend) if matrices else []
    return [(parts[index], parts[index + 1], parts[index + 2]) for index in range(0, len(parts), 3)]


def probe(device: torch.device, backend: str, dtype: torch.dtype) -> float:
    """The relative error of U S Vh and of the spectra on a small fixed batch, against a float64 SVD on the CPU."""
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=generator).to(dtype) for shape in ((96, 48), (48, 48), (48, 160))]
    results = batched_svd([matrix.to(device) for matrix in matrices], 8, backend=backend)
    exact, errors = reference.smallest_triplets(matrices, [8] * 3), []
    for (u, s, vh), (true_u, true_s, true_vh) in zip(results, exact, strict=True):
        expected = true_u * true_s @ true_vh
        errors.append(((u * s).cpu().double() @ vh.cpu().double() - expected).norm() / expected.norm())
    found = SVD.pick(backend, results[0][0]).singular_values([matrix.to(device) for matrix in matrices])
    errors += [
        (s - true).norm() / true.norm() for s, true in zip(found, reference.singular_values(matrices), strict=True)
    ]
    return float(torch.stack(errors).max())
