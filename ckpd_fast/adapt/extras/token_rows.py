"""A few rows of a token table as a parameter of their own, so that no optimizer touches or stores the other rows."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.adapt.decomposition.site import factor_dtype

# The table that each `TokenRows` last gave to a `state_dict`.
_saved: "weakref.WeakKeyDictionary[TokenRows, weakref.ref[Tensor]]" = weakref.WeakKeyDictionary()


class TokenRows(nn.Module):
    """`rows` (tokens, width) stand in for the rows `tokens` of a table (vocabulary, width). They are at least float32.

    Each module that shares a tied table has a `TokenRows`, and only the first of them holds the parameter.
    """

    indices: Tensor
    slots: Tensor
    enabled = True

    def __init__(self, table: Tensor, tokens: Sequence[int], first: "TokenRows | None" = None) -> None:
        super().__init__()
        self.tokens = list(tokens)
        indices = torch.tensor(self.tokens, device=table.device)
        slots = indices.new_full((len(table),), -1).index_copy_(0, indices, torch.arange(len(indices)).to(indices))
        self.register_buffer("indices", indices, persistent=False)
        self.register_buffer("slots", slots, persistent=False)
        # In a tuple, the first is no child, and its rows are not saved twice.
        self._first = () if first is None else (first,)
        if first is None:
            self.rows = nn.Parameter(table.detach()[indices].to(factor_dtype(table)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"enabled": True})

    def extra_repr(self) -> str:
        return f"tokens={len(self.tokens)}"

    @property
    def first(self) -> "TokenRows":
        return self._first[0] if self._first else self

    def table(self, stored: Tensor) -> Tensor:
        """A copy of the stored table with the trained rows, for code that applies the weight itself."""
        return stored.index_copy(0, self.indices, self.first.rows.to(stored))

    def table_to_save(self, stored: Tensor, destination: dict[str, Any]) -> Tensor:
        """Tied modules get one tensor, by which transformers knows to write it once."""
        earlier = _saved[self.first]() if self.first in _saved else None
        if earlier is None or not any(value is earlier for value in destination.values()):
            earlier = self.table(stored).detach()
            _saved[self.first] = weakref.ref(earlier)
        return earlier

    def take_rows(self, table: Tensor) -> None:
        """Copy the rows from a saved table, unless it holds the present ones, rounded."""
        rows, given = self.first.rows.detach(), table.detach()[self.indices.to(table.device)]
        if not torch.equal(rows.to(given), given):
            rows.copy_(given)

    def embed(self, ids: Tensor, looked_up: Tensor, padding: int | None) -> Tensor:
        """`looked_up` (..., width) is the stored table's answer for `ids` (...)."""
        slots = self.slots[ids]
        padding = self.tokens.index(padding) if padding in self.tokens else None
        trained = F.embedding(slots.clamp_min(0), self.first.rows, padding)
        return torch.where(slots[..., None] >= 0, trained.to(looked_up.dtype), looked_up)

    def project(self, x: Tensor, logits: Tensor, bias: Tensor | None) -> Tensor:
        """`logits` (..., vocabulary) are the stored table's for `x` (..., width)."""
        trained = F.linear(x, self.first.rows.to(x), None if bias is None else bias[self.indices])
        return logits.index_copy(-1, self.indices, trained.to(logits.dtype))
