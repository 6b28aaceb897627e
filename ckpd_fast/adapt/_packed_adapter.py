"""The adapter of a layer whose weight bitsandbytes has packed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpd_fast.adapt._adapter import Adapter


class PackedAdapter(Adapter):
    """W' = W − B₀A₀ would take the memory that packing saved, so it is never formed.

    The layer applies its packed W itself, and this adds x (BA − B₀A₀)ᵀ. B₀ and A₀ are the buffers `b0` and `a0`.
    """

    b0: Tensor
    a0: Tensor

    def _split(self, weight: Tensor, b: Tensor, a: Tensor) -> None:
        self.register_buffer("b0", b.detach().to(self.b, copy=True).contiguous())
        self.register_buffer("a0", a.detach().to(self.a, copy=True).contiguous())
        self._starts_at_zero = not b.any()

    def added_to(self, y: Tensor, x: Tensor) -> Tensor:
        """The adapted output, from the layer's own output `y` (..., d_out) for `x` (..., d_in)."""
        self._check_synchronised()
        x = x.to(self.b.dtype)
        if self._starts_at_zero:
            change = F.linear(F.linear(F.dropout(x, self.dropout, self.training), self.a), self.b)
        elif self.training and self.dropout:
            change = F.linear(F.linear(F.dropout(x, self.dropout), self.a), self.b)
            change = change - F.linear(F.linear(x, self.a0), self.b0)
        else:
            # (B − B₀) A + B₀ (A − A₀): neither term is large, so half precision cancels no digits.
            b, a = torch.cat([self.b - self.b0, self.b0], 1), torch.cat([self.a, self.a - self.a0])
            change = F.linear(F.linear(x, a), b)
        return y + change.to(y.dtype)

    def remainder(self, original: Tensor) -> Tensor:
        return self._without(original, self.b0, self.a0)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        before = self.b0.clone(), self.a0.clone()
        super()._load_from_state_dict(*arguments)
        if not (torch.equal(before[0], self.b0) and torch.equal(before[1], self.a0)):
            self.start = self.b0.clone(), self.a0.clone()
            self._starts_at_zero = not self.b0.any()
