"""Spectra and smallest singular vectors of many matrices at once."""

from ckpd_fast.ops.svd.eigh import eigenvalues
from ckpd_fast.ops.svd.grouping import DEFAULT_MEMORY_BUDGET, map_batches
from ckpd_fast.ops.svd.leading import largest_by_products, largest_eigenpairs
from ckpd_fast.ops.svd.op import SVD, batched_svd
from ckpd_fast.ops.svd.shortening import lengthened, shortened
from ckpd_fast.ops.svd.squaring import product, times_thin

__all__ = [
    "DEFAULT_MEMORY_BUDGET",
    "SVD",
    "batched_svd",
    "eigenvalues",
    "largest_by_products",
    "largest_eigenpairs",
    "lengthened",
    "map_batches",
    "product",
    "shortened",
    "times_thin",
]
