"""A few rows of a token table as a parameter of their own, so that no optimizer touches or stores the other rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast.adapt.layers.adapter import factor_dtype


class TokenRows(nn.Module):
    """`rows` (tokens, width) stand in for the rows `tokens` of a table (vocabulary, width). They are at least float32.

    Each module that shares a tied table has a `TokenRows`, and only the first of them holds the parameter.
    """

    indices: Tensor
    enabled = True

    def __init__(self, table: Tensor, tokens: Sequence[int], first: "TokenRows | None" = None) -> None:
        super().__init__()
        self.tokens, self.vocabulary = list(tokens), len(table)
        self.register_buffer("indices", torch.tensor(self.tokens, device=table.device))
        # In a tuple, the first is no child, and its rows are not saved twice.
        self._first = () if first is None else (first,)
        if first is None:
            self.rows = nn.Parameter(table.detach()[self.indices].to(factor_dtype(table)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"enabled": True})

    def extra_repr(self) -> str:
        return f"tokens={len(self.tokens)}"

    @property
    def first(self) -> "TokenRows":
        return self._first[0] if self._first else self

    def forward(self, use: str, *arguments: Any) -> Tensor:
        """As for an `Adapter`, every use is a call of the module that holds the parameter."""
        return self.first(use, *arguments) if self._first else getattr(self, f"_{use}")(*arguments)

    def _table(self, stored: Tensor) -> Tensor:
        """A copy of the stored table with the trained rows."""
        return stored.index_copy(0, self._ids(), self.rows.to(stored))

    def _embed(self, ids: Tensor, looked_up: Tensor, padding: int | None) -> Tensor:
        """`looked_up` (..., width) is the stored table's answer for `ids` (...)."""
        places = torch.arange(len(self.tokens), device=ids.device)
        slots = places.new_full((self.vocabulary,), -1).index_copy(0, self._ids(), places)[ids]
        padding = self.tokens.index(padding) if padding in self.tokens else None
        trained = F.embedding(slots.clamp_min(0), self.rows, padding)
        return torch.where(slots[..., None] >= 0, trained.to(looked_up.dtype), looked_up)

    def _project(self, x: Tensor, logits: Tensor, bias: Tensor | None) -> Tensor:
        """`logits` (..., vocabulary) are the stored table's for `x` (..., width)."""
        trained = F.linear(x, self.rows.to(x), None if bias is None else bias[self._ids()])
        return logits.index_copy(-1, self._ids(), trained.to(logits.dtype))

    def _ids(self) -> Tensor:
        """A copy, since DDP writes into buffers at each call, which would spoil an earlier call's backward pass."""
        return self.indices.clone()
