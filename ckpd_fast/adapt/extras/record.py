"""The record of all that `inject` or `load_adapter` changed beside the adapted layers, so that it can be undone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt._bitsandbytes import is_packed, prepare_for_training
from ckpd_fast.adapt._subclass import TOKENS, reclass
from ckpd_fast.adapt.extras.token_rows import TokenRows


def held(owner: nn.Module, attribute: str) -> Any:
    """A module's parameter or buffer itself. Reading the attribute of an adapted module would give W' + BA."""
    return owner._parameters[attribute] if attribute in owner._parameters else owner._buffers.get(attribute)


@dataclass(eq=False)
class Whole:
    """A parameter or buffer that changes in place."""

    owner: nn.Module
    attribute: str
    original: Tensor
    was_trainable: bool
    trains: bool = False
    travels: bool = False
    replaces: tuple[nn.Parameter | None] | None = None
    """What the owner held before it got a parameter of its own: a tied one, or None."""

    @property
    def tensor(self) -> Tensor:
        return held(self.owner, self.attribute)


class Extras:
    def __init__(self) -> None:
        self.whole: list[Whole] = []
        self.token_owners: list[nn.Module] = []
        self._allowed_to_train: list[Any] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy that is made inside `disabled` is an ordinary one.
        vars(self).update(state)
        self._swap_back()

    def parameters(self) -> list[Any]:
        """Those that train."""
        rows = [rows.rows for rows in self.token_rows() if rows.first is rows]
        return [each.tensor for each in self.whole if each.trains] + rows

    def token_rows(self) -> list[Any]:
        return [owner._modules[TOKENS] for owner in self.token_owners]

    def carry(self, owner: nn.Module, attribute: str, trains: bool, value: Tensor | None = None) -> None:
        """Have a tensor travel with the adapter, after giving it `value` if there is one."""
        tensor = held(owner, attribute)
        if (entry := self._entry(tensor)) is None:
            entry = Whole(owner, attribute, tensor.detach().clone(), tensor.requires_grad)
            self.whole.append(entry)
        entry.travels = True
        entry.trains |= trains and isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if value is not None:
            tensor.detach().copy_(value)

    def untie(self, owner: nn.Module, attribute: str) -> None:
        """Give the owner its own copy of a parameter that it shares. This comes before any `carry`."""
        shared = held(owner, attribute)
        owner._parameters[attribute] = nn.Parameter(shared.detach().clone(), shared.requires_grad)
        self.whole.append(Whole(owner, attribute, shared.detach().clone(), shared.requires_grad, replaces=(shared,)))

    def add_bias(self, owner: nn.Module, zeros: Tensor) -> None:
        owner._parameters["bias"] = nn.Parameter(zeros.clone())
        self.whole.append(Whole(owner, "bias", zeros, True, replaces=(None,)))

    def add_tokens(self, owners: Sequence[nn.Module], tokens: Sequence[int], values: Tensor | None = None) -> None:
        """Train the rows `tokens` of the one table that `owners` share."""
        table = held(owners[0], "weight")
        first = TokenRows(table, tokens)
        if values is not None:
            first.rows.detach().copy_(values)
        for owner in owners:
            owner.add_module(TOKENS, first if owner is owners[0] else TokenRows(table, tokens, first))
            reclass(owner)
            self.token_owners.append(owner)

    def allow_training(self, model: nn.Module) -> None:
        """`Trainer` refuses a model that says it is quantised, unless its adapters are PEFT's."""
        if any(map(is_packed, model.modules())):
            prepare_for_training(model)
            self._allowed_to_train = [module for module in model.modules() if vars(module).get("is_quantized")]
            for module in self._allowed_to_train:
                module.is_quantized = False

    def hide(self) -> bool:
        """Make the model compute as it did before. False if it already does."""
        if self._is_hidden():
            return False
        for each in self.whole:
            self._hidden.append((each.tensor, each.tensor.data))
            each.tensor.data = each.original.to(each.tensor)
        for rows in self.token_rows():
            rows.enabled = False
        return True

    def show(self) -> bool:
        """Undo `hide`. False if nothing was hidden."""
        was_hidden = self._is_hidden()
        self._swap_back()
        for rows in self.token_rows():
            rows.enabled = True
        return was_hidden

    def _is_hidden(self) -> bool:
        return bool(self._hidden) or not all(rows.enabled for rows in self.token_rows())

    def _swap_back(self) -> None:
        while self._hidden:
            tensor, trained = self._hidden.pop()
            tensor.data = trained.to(tensor.device, tensor.dtype)

    def release(self, keep_training: bool) -> None:
        """Take the record's traces off the model, which is left with the trained values or the original ones."""
        self.show()
        with torch.no_grad():
            for owner, rows in zip(self.token_owners, self.token_rows(), strict=True):
                if keep_training:
                    table = held(owner, "weight")
                    table.index_copy_(0, rows.indices, rows.first.rows.to(table))
                delattr(owner, TOKENS)
                reclass(owner)
            for each in reversed(self.whole):
                each.tensor.requires_grad_(each.was_trainable)
                if keep_training:
                    continue
                if each.replaces:
                    each.owner._parameters[each.attribute] = each.replaces[0]
                else:
                    each.tensor.copy_(each.original)
        for module in self._allowed_to_train:
            module.is_quantized = True
        self.whole, self.token_owners, self._allowed_to_train = [], [], []

    def _entry(self, tensor: Tensor) -> Whole | None:
        return next((each for each in self.whole if each.tensor is tensor), None)
