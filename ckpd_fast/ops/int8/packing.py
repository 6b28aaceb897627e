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


def _state(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """Writes through `.data` and in inference mode leave the version as it is, so a few values are compared too."""
    if tensor is None:
        return None
    count = min(_SAMPLES, *tensor.shape)
    step = sum(size // count * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 0 if tensor.is_inference() else tensor._version, tensor.as_strided((count,), (step,)).tolist()


def packed(
    pack: Callable[[Tensor, Tensor | None, Tensor | None], T], weight: Tensor, mean: Tensor | None, std: Tensor | None
) -> T:
    """`pack(weight, mean, std)`, called again only when one of them has changed."""
    views = _PACKED.setdefault(weight.untyped_storage(), {})
    view = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, mean is None and std is None
    state = [_state(weight), *(None if t is None else (t.data_ptr(), _state(t)) for t in (mean, std))]
    if (kept := views.get(view)) is None or kept[0] != state:
        # Holding the statistics keeps their addresses from being reused.
        kept = views[view] = state, pack(weight, mean, std), mean, std
    return kept[1]


def release(weight: Tensor) -> None:
    """Free the packed forms of this weight."""
    _PACKED.pop(weight.untyped_storage(), None)
