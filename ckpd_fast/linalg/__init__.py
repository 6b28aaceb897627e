"""Spectra and smallest singular vectors of many matrices at once. Tensors in, tensors out."""

from ckpd_fast.linalg._batches import DEFAULT_MEMORY_BUDGET, map_batches
from ckpd_fast.linalg._svd import Triplet, direct_triplet, singular_values, smallest_triplets

__all__ = ["DEFAULT_MEMORY_BUDGET", "Triplet", "direct_triplet", "map_batches", "singular_values", "smallest_triplets"]
