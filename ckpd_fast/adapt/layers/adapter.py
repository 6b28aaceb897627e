"""An adapter: the change BA − B₀A₀ to one weight W. `subclass` makes the weight's module compute with it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast import ops
from ckpd_fast.adapt.layers.sharding import whole
from ckpd_fast.ops.adapter import Start, joined

WRAP_LAST = (
    "DistributedDataParallel synchronises only the parameters that it was given, so inject first and wrap afterwards"
)
CONSTANTS = ("b0", "a0", "guard", "anchor")


class Adapter(nn.Module):
    """The parameters `b` (d_out, r) and `a` (r, d_in) train, and the layer applies W + BA − B₀A₀.

    The other parameters are frozen. They are no buffers, because FSDP would neither shard those nor make the ranks
    agree on them, and DDP would send them at every step.

    Attributes:
        b0: B₀, and `a0` is A₀: the factors before training. Both are None where B starts at zero.
        guard: G (d_in, k), or None. With it, A = a − (a G − anchor) Gᵀ, so a step of `a` moves A by that step times
            I − G Gᵀ. `anchor` (r, k) is a G before training.
        merged: Zero. It is 1 in a checkpoint whose W includes the change, and absent in those of releases up to 0.2.
    """

    b0: Any
    a0: Any
    guard: Any
    anchor: Any
    enabled = True
    origin: tuple[Tensor, Tensor, Tensor] | None = None
    """B, A and the weight's fingerprint before all training, if W already includes some of it."""
    plan: Any = None
    """The plan's scores and selection, which `merge` passes on."""
    saved: Tensor | None = None
    """The size of each tensor that trains, when it was last loaded or saved."""
    _checked_in = 0

    def __init__(self, b: Tensor, a: Tensor, start: Start, guard: Tensor | None, dropout: float) -> None:
        super().__init__()
        self.b, self.a = (nn.Parameter(x.detach().clone(memory_format=torch.contiguous_format)) for x in (b, a))
        self.dropout = dropout
        with torch.autocast(a.device.type, enabled=False):
            anchor = None if guard is None else self.a.detach() @ guard.to(a)
        values = (*(start or (None, None)), guard, anchor, a.new_zeros(1))
        for name, value in zip((*CONSTANTS, "merged"), values, strict=True):
            self.set_constant(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy that is made inside `disabled` is an ordinary one.
        super().__setstate__(state | {"enabled": True})

    def extra_repr(self) -> str:
        return f"rank={len(self.a)}, dropout={self.dropout}"

    def set_constant(self, name: str, value: Tensor | None) -> None:
        if value is not None:
            value = value.detach().to(self.a.device, copy=True, memory_format=torch.contiguous_format)
        self.register_parameter(name, None if value is None else nn.Parameter(value, requires_grad=False))

    def tensors(self) -> dict[str, Tensor]:
        """Its parameters' values by name."""
        return {name: whole(parameter) for name, parameter in self.named_parameters()}

    def forward(self, use: str, *arguments: Any) -> Tensor:
        """Every use is a call of the module, since that is when FSDP and offloading fetch its parameters."""
        self._check_synchronised()
        return getattr(self, f"_{use}")(*factors(self._parameters), *arguments)

    def _linear(
        self, b: Tensor, a: Tensor, start: Start, x: Tensor, weight: Tensor, bias: Tensor | None, int8: Callable | None
    ) -> Tensor:
        """x (W + BA − B₀A₀)ᵀ + bias, for x (..., d_in). `int8` is how a quantised layer applies its W."""
        if self.training and self.dropout:
            return self._added(b, a, start, x, (int8 or F.linear)(x, weight, bias))
        if int8 is not None:
            return int8(x, weight, bias, b, a, start)
        return ops.adapter_linear(x, weight, b, a, bias, start=start)

    def _added(self, b: Tensor, a: Tensor, start: Start, x: Tensor, y: Tensor) -> Tensor:
        """The same, from the layer's own output y. Dropout acts on the input of A alone."""

        def low_rank(x: Tensor, b: Tensor, a: Tensor) -> Tensor:
            return F.linear(F.linear(x, a.to(x.dtype)), b.to(x.dtype)).to(y.dtype)

        if not (self.training and self.dropout):
            return y + low_rank(x, *joined(b, a, start))
        change = low_rank(F.dropout(x, self.dropout), b, a)
        return y + (change if start is None else change - low_rank(x, *start))

    def _weight(self, b: Tensor, a: Tensor, start: Start, weight: Tensor) -> Tensor:
        """W + BA − B₀A₀. The input is out of reach here, so dropout removes the same channels from all its rows."""
        if self.training and self.dropout:
            a = a * F.dropout(a.new_ones(a.shape[1]), self.dropout)
        return changed(weight, b, a, start).to(weight.dtype)

    def _embed(self, b: Tensor, a: Tensor, start: Start, ids: Tensor, y: Tensor, padding: int | None) -> Tensor:
        """The columns `ids` (...) of that sum, as (..., d_out), from those of W in y."""
        b, a = joined(b, a, start)
        with torch.autocast(ids.device.type, enabled=False):
            return (y + F.linear(F.embedding(ids, a.T, padding), b)).to(y.dtype)

    def _check_synchronised(self) -> None:
        """`inject` cannot see a wrapper around the module that it is given. A forward pass can."""
        if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and self.b.requires_grad):
            return
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is None or self._checked_in == id(wrapper):
            return
        known = any(p is self.b for p in wrapper._module_parameters)
        if not known and any(
            p is self.b for name, p in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore
        ):
            raise RuntimeError(f"the adapters were added after the model was wrapped: {WRAP_LAST}")
        self._checked_in = id(wrapper)


def factors(tensors: dict[str, Any]) -> tuple[Tensor, Tensor, Start]:
    """B, A and the start, from an adapter's parameters by name."""
    b, a = tensors["b"], tensors["a"]
    if (guard := tensors.get("guard")) is not None:
        guard = guard.detach().to(a.dtype)
        with torch.autocast(a.device.type, enabled=False):
            a = torch.addmm(a, torch.addmm(tensors["anchor"].detach(), a, guard, alpha=-1), guard.T)
    return b, a, None if tensors.get("b0") is None else (tensors["b0"].detach(), tensors["a0"].detach())


def changed(weight: Tensor, b: Tensor, a: Tensor, start: Start) -> Tensor:
    """W + BA − B₀A₀ in at least float32. It is exactly W while the factors have not moved."""
    dtype = torch.promote_types(factor_dtype(weight), b.dtype)
    b, a = joined(b, a, start)
    with torch.autocast(weight.device.type, enabled=False):
        return weight + b.to(weight.device, dtype) @ a.to(weight.device, dtype)


def factor_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)
