"""A covariance held as the few rows that it sums: F (rows, d) in place of C = FᵀF (d, d).

The last convolutions of a ResNet read 4,608 numbers at a few places in each image. F is then a small fraction of C,
and so is the work that it takes. F has fewer rows than columns, which tells the two apart.
"""

from collections import UserDict
from collections.abc import Mapping

import torch
from torch import Tensor

from ckpd_fast.ops.covariance import accumulate_covariance

_LEAST_WIDTH = 1024


def are_few(rows: int, width: int) -> bool:
    return width >= _LEAST_WIDTH and 3 * rows <= width


def is_rows(held: Tensor) -> bool:
    return held.shape[0] < held.shape[1]


def as_matrix(held: Tensor) -> Tensor:
    """C, from either form."""
    if not is_rows(held):
        return held
    matrix = held.new_zeros(held.shape[1], held.shape[1])
    accumulate_covariance(matrix, held)
    return matrix


def joined(total: Tensor, term: Tensor) -> Tensor:
    """The sum of two covariances in either form. It may be written into `total`."""
    if is_rows(total) and is_rows(term) and are_few(len(total) + len(term), total.shape[1]):
        return torch.cat([total, term])
    total = as_matrix(total)
    if not is_rows(term):
        return total.add_(term)
    accumulate_covariance(total, term)
    return total


class Covariances(UserDict[str, Tensor]):
    """C by layer name, formed when it is read."""

    def __getitem__(self, name: str) -> Tensor:
        return as_matrix(self.data[name])


def as_held(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A field of `Statistics` without forming anything."""
    return tensors.data if isinstance(tensors, Covariances) else tensors
