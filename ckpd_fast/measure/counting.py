"""The arithmetic and memory traffic of each layer, and the least time that this machine would take for them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ckpd_fast.measure import ceiling
from ckpd_fast.measure.following import ROOT


@dataclass
class Work:
    """Ops are kept apart, since one that is bound by memory cannot hide behind another's arithmetic."""

    ops: list[tuple[float, torch.dtype, int]] = field(default_factory=list)
    """Each one's operations, their dtype, and the bytes that it reads and writes."""
    allocated: int = 0
    linears: list[tuple[int, int, int]] = field(default_factory=list)
    """The rows, inner size and columns of each float32 product with a frozen weight."""

    @property
    def flops(self) -> float:
        return sum(flops for flops, _, _ in self.ops)

    @property
    def moved(self) -> int:
        return sum(moved for _, _, moved in self.ops)

    def least_seconds(self, device: torch.device) -> float:
        def seconds(flops: float, dtype: torch.dtype, moved: int) -> float:
            multiplying = flops / ceiling.flops_per_second(device, dtype) if flops else 0
            return max(multiplying, moved / ceiling.bytes_per_second(device, moved <= ceiling.CACHED_BYTES))

        return sum(seconds(*op) for op in self.ops)


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _attention(q: Tensor, k: Tensor, causal: bool) -> float:
    return (2 if causal else 4) * q.numel() * k.shape[-2]


def _in_six(x: Tensor) -> tuple[int, torch.dtype]:
    """A GPU multiplies float32 rows as six products in bfloat16."""
    return (6, torch.bfloat16) if x.is_cuda and x.dtype == torch.float32 else (1, x.dtype)


# What PyTorch's own counter lacks. The adapter's low rank is left out, as work that a merged layer would not have.
_FLOPS: dict[str, Callable[..., tuple[float, torch.dtype]]] = {
    "adapter_linear": lambda x, weight, *_: (2 * _rows(x) * weight.numel(), x.dtype),
    "int8_linear": lambda x, weight, *_: (2 * _rows(x) * weight.numel(), torch.int8 if x.is_cpu else x.dtype),
    "attention": lambda q, k, v, mask, keep, dout, causal, *_: (
        (1 if dout is None else 2.5) * _attention(q, k, causal),
        q.dtype,
    ),
    "accumulate_covariance": lambda cov, x, *_: (_in_six(x)[0] * _rows(x) * cov.numel(), _in_six(x)[1]),
    "accumulate_cross": lambda out, _, y, x, *rest: (2 * _in_six(x)[0] * _rows(x) * out.numel(), _in_six(x)[1]),
    "selective_scan": lambda u, delta, A, *_: (5 * delta.numel() * A.shape[-1], torch.float32),
    "selective_scan_backward": lambda u, delta, A, *_: (17 * delta.numel() * A.shape[-1], torch.float32),
    "_linear_pointwise": lambda x, weight, *_: (2 * _rows(x) * weight.numel(), x.dtype),
    "_scaled_dot_product_flash_attention_for_cpu": lambda *x: (_attention(x[0], x[1], any(x[4:5])), x[0].dtype),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda *x: (2.5 * _attention(x[1], x[2], x[7]), x[1].dtype),
}
_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
_GATHERING = ("embedding", "index", "index_select", "gather")


def _bytes(tensor: Tensor) -> int:
    """An expanded axis is read once."""
    return tensor.itemsize * math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )


def _dense(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested]


class Counter(TorchDispatchMode):
    def __init__(self, frozen: list[Tensor]) -> None:
        super().__init__()
        self.work: dict[str, Work] = defaultdict(Work)
        self._owner, self._frozen = ROOT, {weight.data_ptr() for weight in _dense(frozen)}

    def switch(self, layer: str) -> None:
        self._owner = layer

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        inputs, outputs, work = _dense((args, kwargs)), _dense(out), self.work[self._owner]
        if func.is_view or not (inputs or outputs):
            return out
        if not (func._schema.is_mutable or name == "_unsafe_view"):
            work.allocated += sum(map(_bytes, outputs))
        if name in _UNWRITTEN:
            return out
        flops, dtype = 0.0, torch.float32
        if name in _FLOPS:
            flops, dtype = _FLOPS[name](*args)
        elif func.overloadpacket in flop_registry and inputs and inputs[-1].is_floating_point():
            flops, dtype = flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=out), inputs[-1].dtype
        work.ops.append((flops, dtype, sum(map(_bytes, (outputs if name in _GATHERING else inputs) + outputs))))
        weights = [x for x in inputs if x.ndim == 2 and x.data_ptr() in self._frozen]
        if flops and weights and outputs and dtype == torch.float32:
            columns = outputs[0].shape[-1]
            work.linears.append((_rows(outputs[0]), weights[0].numel() // max(columns, 1), columns))
        return out


def of_decomposition(d_out: int, d_in: int) -> Work:
    """One Gram matrix of W Ĉ, and its reduction to a tridiagonal."""
    short, long = sorted((d_out, d_in))
    return Work([(short**2 * (long + 4 * short / 3), torch.float64, 8 * short * long)], 8 * short * (long + 4 * short))
