"""Keeps each weight's packed forms for as long as the weight lives and stays the same.

The op takes the exact weight and looks its packed form up here. So a model holds nothing that could go stale, and
copying, moving, loading, merging and compiling it need no care. A tensor's version counter misses writes through
`.data`, by fused optimisers, by NumPy and by other processes, so every forward pass takes a checksum of the bytes.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

T = TypeVar("T")

# By storage, then by range of bytes: their checksum, and the forms of each view. The backward pass packs the transpose.
_PACKED: WeakKeyDictionary[UntypedStorage, dict[tuple[int, int], tuple[int, dict[Any, Any]]]] = WeakKeyDictionary()


def packed(
    pack: Callable[[Tensor, Tensor | None, Tensor | None], T],
    checksum: Callable[[int, int], int],
    weight: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    verify: bool,
) -> T:
    """`pack(weight, mean, std)`, called again only when one of them has changed.

    `checksum` takes an address and a number of bytes. A backward pass need not `verify`, since its forward pass has.
    """
    (rows, columns), strides, size = weight.shape, weight.stride(), weight.element_size()
    span = int(weight.storage_offset()) * size, ((rows - 1) * strides[0] + (columns - 1) * strides[1] + 1) * size
    view = rows, columns, strides, weight.dtype, mean is None, std is None
    spans = _PACKED.setdefault(weight.untyped_storage(), {})
    known, forms = spans.get(span, (None, {}))
    if (verify or view not in forms) and (found := checksum(weight.data_ptr(), span[1])) != known:
        _, forms = spans[span] = found, {}
    statistics = [tensor for tensor in (mean, std) if tensor is not None]
    if (kept := forms.get(view)) is None or not all(map(torch.equal, kept[1], statistics)):
        kept = forms[view] = pack(weight, mean, std), [tensor.detach().clone() for tensor in statistics]
    return kept[0]


def release(weight: Tensor) -> None:
    """Free the packed forms of this weight."""
    _PACKED.pop(weight.untyped_storage(), None)
