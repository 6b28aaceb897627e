"""A few leading eigenpairs of a symmetric matrix, given whole or known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor

from ckpd_fast.ops.svd.eigh import Eigenproblems
from ckpd_fast.ops.svd.squaring import times_thin
from ckpd_fast.runtime import upload

# An eigenpair is done once |A v − λ v| is this share of λ. The error of λ is about the square of it.
_RESIDUAL = 1e-4
_LEAST_BLOCK = 8
# The iteration takes about eight blocks. With fewer than this many in the whole matrix, a dense solver is as quick.
_FEWEST_BLOCKS = 16


def largest_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest eigenvalues of a symmetric matrix, ascending, and their vectors (n, count)."""
    values, vectors = Eigenproblems(matrix.double()[None]).pairs(0, count, largest=True)
    return values.to(matrix), vectors.to(matrix)


def largest_by_products(multiply: Callable[[Tensor], Tensor], like: Tensor, count: int) -> tuple[Tensor, Tensor] | None:
    """The same for a positive semidefinite A, from its products.

    `multiply(x)` is A x for x (n, k), and `like` (..., n) has A's dtype and device. This is block Lanczos, with a block
    as large as `count` so that no repeated eigenvalue is missed. None says that a dense solver is the better choice:
    A is small, or half of its dimensions did not suffice.
    """
    side, block = like.shape[-1], max(count, _LEAST_BLOCK)
    if side < _FEWEST_BLOCKS * block:
        return None
    most, rounding = side // 2 // block * block, 8 * torch.finfo(like.dtype).eps
    basis, projected = like.new_empty(most, side), like.new_zeros(most, most)
    start = torch.randn(side, block, dtype=like.dtype, device="cpu", generator=torch.Generator().manual_seed(0))
    fresh = torch.linalg.qr(upload(start, like.device)).Q
    for size in range(block, most + 1, block):
        known, last = basis[:size], slice(size - block, size)
        basis[last] = fresh.T
        product = multiply(fresh)
        projected[:size, last] = known @ product
        projected[last, : size - block] = projected[: size - block, last].T
        outside = product - times_thin(known.T, projected[:size, last])
        values, vectors = largest_eigenpairs(projected[:size, :size], count)
        if ((outside @ vectors[last]).norm(dim=0) <= _RESIDUAL * values + rounding * values[-1]).all():
            vectors = times_thin(known.T, vectors)
            skew = vectors.T @ vectors - torch.eye(count, dtype=like.dtype, device=like.device)
            return (values, vectors) if skew.abs().max() < _RESIDUAL else None
        # Where A has few directions left, what remains is rounding, which leans on the basis until cleared again.
        fresh = torch.linalg.qr(outside).Q
        fresh = torch.linalg.qr(fresh - times_thin(known.T, known @ fresh)).Q
    return None
