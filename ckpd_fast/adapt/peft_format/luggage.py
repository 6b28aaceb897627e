"""Which tensors go into an adapter folder beside the LoRA."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ckpd_fast.adapt._adapter import Adapter
from ckpd_fast.adapt._inject import extras_in
from ckpd_fast.adapt._layers import Layer
from ckpd_fast.adapt._subclass import TOKENS, base_parameters, base_tensors
from ckpd_fast.adapt.extras.new_weights import lacking, new_tokens, token_tables
from ckpd_fast.adapt.extras.record import held
from ckpd_fast.adapt.peft_format.names import is_inside


class Luggage:
    """All that trained beside the adapters, all that the base checkpoint lacks, and the `heads` that PEFT requires."""

    def __init__(self, model: nn.Module, injected: list[tuple[Layer, Adapter]], heads: Collection[str]) -> None:
        self.whole: dict[str, Tensor] = {}
        """By each of their names in the model."""
        self.tokens: dict[str, tuple[list[int], Tensor]] = {}
        """The ids and rows of single tokens, under the first module that holds each table."""
        self.token_tables: list[str] = []
        """Every module that holds such a table."""
        self.added_biases: dict[str, Tensor] = {}
        """Of layers that have no bias in the base model."""
        self.parameters: set[int] = set()
        """The ids of the parameters that are saved whole."""
        self.tables: set[int] = set()
        """The ids of the parameters of which rows are saved."""

        parameters, modules = base_parameters(model, aliases=True), {m: name for name, m in model.named_modules()}
        entries = [each for extras in extras_in(model) for each in extras.whole if each.owner in modules]
        added = {id(each.tensor): each for each in entries if each.replaces and each.replaces[0] is None}
        self.added_biases = {modules[each.owner]: each.tensor for each in added.values()}
        chosen = {id(each.tensor) for each in entries if each.travels} | {
            id(parameters[name]) for name in lacking(model)
        }
        adapted = {id(layer.parameter): (layer, adapter) for layer, adapter in injected}
        chosen |= self._take_tokens(model, chosen | set(adapted))

        for name, (owner, attribute) in base_tensors(model).items():
            tensor = held(owner, attribute)
            with_owner = not isinstance(tensor, nn.Parameter) and any(id(p) in chosen for p in owner.parameters(False))
            in_head = is_inside(name.rpartition(".")[0], heads)
            if id(tensor) not in added and (id(tensor) in chosen or with_owner or in_head):
                self.parameters.add(id(tensor))
                self.whole[name] = tensor
                if id(tensor) in adapted and not adapted[id(tensor)][0].packed:
                    layer, adapter = adapted[id(tensor)]
                    weight = adapter.merged(layer.weight) if in_head else adapter.first_weight(layer.weight)
                    self.whole[name] = layer.layout.to_stored(weight).to(tensor.dtype)
        self.parameters |= set(added)
        self.trained = [name for name in self.whole if name in parameters and parameters[name].requires_grad]
        """The names in `whole` that can train."""

    def _take_tokens(self, model: nn.Module, taken: Collection[int]) -> set[int]:
        """Note the rows of trained and of new tokens. Returns the ids of the parameters that must go whole instead."""
        new, tables, whole = new_tokens(model), token_tables(model), set()
        for name, module in (tables | {n: m for n, m in model.named_modules() if TOKENS in m._modules}).items():
            table = held(module, "weight")
            rows: Any = module._modules.get(TOKENS)
            added = new if name in tables else []
            if added and (bias := held(module, "bias")) is not None:
                whole.add(id(bias))
            if added and (table.requires_grad or id(table) in taken):
                whole.add(id(table))
            if rows is None and (not added or id(table) in whole):
                continue
            self.token_tables.append(name)
            if id(table) not in self.tables:
                self.tables.add(id(table))
                tokens = sorted({*added, *(rows.tokens if rows else ())})
                self.tokens[name] = tokens, (rows.table(table.to(rows.first.rows)) if rows else table)[tokens]
        return whole
