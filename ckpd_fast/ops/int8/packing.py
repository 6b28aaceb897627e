"""Keeps each weight's packed form for as long as the weight lives and stays the same.

The op takes the exact weight and looks its packed form up here. So a model holds nothing that could go stale, and
copying, moving, loading, merging and compiling it need no care.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

T = TypeVar("T")

_SAMPLES = 8
# By storage, and then by view: the backward pass packs the transpose.
_PACKED: WeakKeyDictionary[UntypedStorage, dict[tuple[Any, ...], tuple[Any, ...]]] = WeakKeyDictionary()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def packed(
    pack: Callable[[Tensor, Tensor | None, Tensor | None], T], weight: Tensor, mean: Tensor | None, std: Tensor | None
) -> T:
    """`pack(weight, mean, std)`, called again only when one of them has changed."""
    (rows, columns), strides = weight.shape, weight.stride()
    count = min(_SAMPLES, rows, columns)
    # Writes through `.data` and in inference mode leave the version as it is, so a few values are compared too.
    sample = weight.as_strided((count,), (rows // count * strides[0] + columns // count * strides[1],)).tolist()
    state = [_version(weight), sample, *[None if t is None else (t.data_ptr(), _version(t)) for t in (mean, std)]]
    views = _PACKED.setdefault(weight.untyped_storage(), {})
    view = weight.storage_offset(), rows, columns, strides, weight.dtype, mean is None and std is None
    if (kept := views.get(view)) is None or kept[0] != state:
        # Holding the statistics keeps their addresses from being reused.
        kept = views[view] = state, pack(weight, mean, std), mean, std
    return kept[1]


def release(weight: Tensor) -> None:
    """Free the packed forms of this weight."""
    _PACKED.pop(weight.untyped_storage(), None)
