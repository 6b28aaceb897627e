"""Symmetric float64 eigenproblems in a batch: on our kernels where they are faster, and otherwise on PyTorch's."""

import os
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from ckpd_fast.ops import tuning
from ckpd_fast.ops.bridges import libraries, to_triton
from ckpd_fast.ops.svd import native

# The CPU kernel rewrites the matrix in each pass, and LAPACK catches up once that outgrows the cache.
# For vectors it does so later, since PyTorch can only ask it for all of them.
_NATIVE_SIDES = {"eigenvalues": 1536, "eigenvectors": 4096}
_NATIVE_THREADS = 2
# The GPU kernel gives each matrix one multiprocessor, and cuSOLVER gives it all. So ours needs a batch that grows with
# the side. PyTorch batches sides up to 32 itself, and from 2.12 on, all.
_TRITON_SIDES = range(33, 2049)
_SIDE_FOR_EACH_MATRIX = 96
_WARPS = {"triton, 8 warps": 8, "triton, 16 warps": 16}
_PYTORCH = "pytorch"
_TRITON = to_triton.backend(None)


def eigenvalues(grams: Tensor) -> Tensor:
    """(batch, n) ascending, on the CPU, of matrices as `lower_grams` gives them."""
    if reductions := _reductions(grams, vectors=False):
        return torch.stack([reduction.values for reduction in reductions])
    if warps := _triton_warps(grams):
        import ckpd_fast.kernels.spectrum as spectrum

        with torch.cuda.device_of(grams):
            return spectrum.eigenvalues(grams, warps).cpu()
    # Transposed, they are already in LAPACK's order.
    return torch.linalg.eigvalsh(grams.mT, "U").cpu()


class Eigenproblems:
    """All eigenvalues, and the eigenvectors that are asked for."""

    def __init__(self, grams: Tensor) -> None:
        self._grams, self.reductions = grams, _reductions(grams, vectors=True)
        """Empty unless our CPU kernel has solved them."""
        self._whole: tuple[Tensor, Tensor] | None = None
        self.values = torch.stack([r.values for r in self.reductions]) if self.reductions else self.whole()[0].cpu()
        """(batch, n) ascending, on the CPU."""

    def whole(self) -> tuple[Tensor, Tensor]:
        """The values and all vectors, in columns, on the matrices' device."""
        self._whole = self._whole or torch.linalg.eigh(self._grams.mT, "U")
        return self._whole

    def pairs(self, index: int, count: int, largest: bool) -> tuple[Tensor, Tensor]:
        """One matrix's `count` smallest or largest values, ascending, and their vectors, on its device."""
        places = slice(-count, None) if largest else slice(count)
        if self.reductions and 2 * count <= self._grams.shape[1]:
            with suppress(RuntimeError):
                return self.values[index, places], self.reductions[index].vectors(places)
        values, vectors = self.whole()
        return values[index, places], vectors[index, :, places]


def _choose(decision: str, ours: Iterable[str], usual: str, grams: Tensor) -> str:
    sizes = len(grams), grams.shape[1] ** 2
    return tuning.choose(decision, (*ours, _PYTORCH), usual, grams.device, grams.dtype, sizes)


def _reductions(grams: Tensor, vectors: bool) -> list[native.Reduction]:
    """Empty where PyTorch is to solve them."""
    if grams.is_cpu and not libraries.refusal(grams.new_empty(0, dtype=torch.float32)):
        decision = "eigenvectors" if vectors else "eigenvalues"
        suits = grams.shape[1] <= _NATIVE_SIDES[decision] and torch.get_num_threads() <= _NATIVE_THREADS
        if _choose(decision, [libraries.NATIVE], libraries.NATIVE if suits else _PYTORCH, grams) != _PYTORCH:
            with suppress(RuntimeError):
                return [native.Reduction(gram) for gram in grams]
    return []


def _triton_warps(grams: Tensor) -> int | None:
    """None where PyTorch is to solve them."""
    batch, side, _ = grams.shape
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # which would take hours
    if not grams.is_cuda or interpreted or side not in _TRITON_SIDES or _TRITON.refusal(grams.new_empty(0).float()):
        return None
    suits = torch.__version__ < "2.12" and batch > side / _SIDE_FOR_EACH_MATRIX + 1
    return _WARPS.get(_choose("eigenvalues", _WARPS, next(iter(_WARPS)) if suits else _PYTORCH, grams))
