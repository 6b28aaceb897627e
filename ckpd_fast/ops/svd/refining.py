"""Singular values that squaring has drowned, recomputed from the matrices themselves, in one batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ckpd_fast.ops.svd.squaring import as_wide, times_thin
from ckpd_fast.runtime import download, upload

# A Gram eigenvalue has an absolute error near 1e-16 λ_max. Below this share of λ_max, under four digits are left.
RESOLVED = 1e-12
# Inverse iteration runs until what lies outside its block has shrunk by this much.
_SHRINK = 4e5
_MOST_STEPS = 24
# A basis that is further than this from orthonormal would move the singular values by as much.
_SKEW = 1e-6


def resolve(
    matrices: Sequence[Tensor], grams: Tensor, eigenvalues: Tensor, least: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Each matrix's descending singular values, from its Gram matrix's ascending eigenvalues, which are on the CPU.

    `least` may hold each one's smallest few, descending, that were found with their vectors.
    """
    eigenvalues = eigenvalues.clamp_min(0)
    values, lost = list(eigenvalues.sqrt()), (eigenvalues < RESOLVED * eigenvalues[:, -1:]).sum(1).tolist()
    known = [i for i, found in enumerate(least) if 0 < lost[i] <= len(found)]
    for i, found in zip(known, download([least[i] for i in known]), strict=True):
        values[i][: len(found)] = found.flip(0)
    steps = {i: _steps(eigenvalues[i], count) for i, count in enumerate(lost) if count and i not in known}
    refined = {}
    if quick := [i for i in steps if steps[i]]:
        blocks = set.intersection(*(set(steps[i]) for i in quick))
        block, count = min(((size, max(steps[i][size] for i in quick)) for size in blocks), key=math.prod)
        shifted = torch.stack([grams[i] for i in quick])
        shifted.diagonal(dim1=1, dim2=2).add_(upload(_shift(eigenvalues[quick])[:, None], grams.device))
        refined = dict(zip(quick, _smallest([matrices[i] for i in quick], shifted, block, count), strict=True))
    for i in steps:
        if (smallest := refined.get(i)) is None:
            values[i] = torch.linalg.svdvals(matrices[i].double()).cpu()
        else:
            values[i][: lost[i]] = smallest[: lost[i]]
    return [spectrum.sort(descending=True).values for spectrum in values]


def _shift(eigenvalues: Tensor) -> Tensor:
    """Keeps the Cholesky factor real."""
    return RESOLVED / 100 * eigenvalues[..., -1]


def _steps(eigenvalues: Tensor, lost: int) -> dict[int, int]:
    """For each size of block that would do, the steps it takes. The larger, the further the spectrum has risen."""
    shifted, half = (eigenvalues + _shift(eigenvalues)).tolist(), len(eigenvalues) // 2
    sizes = [size for size in (*(8 << power for power in range(12)), half) if lost + 4 <= size <= half]
    gains = {size: math.log(shifted[size - 4] / shifted[lost - 1], _SHRINK) for size in sizes}
    return {size: math.ceil(1 / gain) + 1 for size, gain in gains.items() if gain * _MOST_STEPS >= 1}


def _smallest(matrices: Sequence[Tensor], shifted: Tensor, block: int, steps: int) -> list[Tensor | None]:
    """Each matrix's `block` least singular values, ascending; None where a factorisation failed."""
    lower, failed = torch.linalg.cholesky_ex(shifted)
    start = torch.randn(shifted.shape[1], block, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    basis = upload(start, shifted.device)
    for _ in range(steps):
        half = _straightened(torch.linalg.solve_triangular(lower, basis, upper=False))
        basis = _straightened(torch.linalg.solve_triangular(lower.mT, half, upper=True))
    basis = _straightened(basis)
    skew = torch.linalg.matrix_norm(basis.mT @ basis - torch.eye(block, dtype=basis.dtype, device=basis.device))
    failed = (failed != 0) | ~(skew < _SKEW)
    basis = basis.nan_to_num(0, 0, 0)
    longs = (times_thin(as_wide(matrix).T, part) for matrix, part in zip(matrices, basis, strict=True))
    within = [torch.linalg.qr(long, "r").R for long in longs]
    *within, failed = download([*within, failed])
    return [None if bad else torch.linalg.svdvals(r).flip(0) for r, bad in zip(within, failed, strict=True)]


def _straightened(columns: Tensor) -> Tensor:
    """The same spans by Cholesky QR: orthonormal unless the columns were nearly dependent, and then far less so.

    On CUDA, `torch.linalg.qr` takes tall matrices one at a time. Each step here takes the whole batch.
    """
    columns = columns / torch.linalg.vector_norm(columns, dim=1, keepdim=True)
    gram = columns.mT @ columns
    gram.diagonal(dim1=1, dim2=2).add_(RESOLVED)
    upper = torch.linalg.cholesky_ex(gram).L.mT
    return torch.linalg.solve_triangular(upper, columns, upper=True, left=False)
