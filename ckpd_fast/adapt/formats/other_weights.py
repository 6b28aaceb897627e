"""Which tensors go into an adapter folder beside the LoRA."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ckpd_fast.adapt.formats.names import is_inside
from ckpd_fast.adapt.injection.record import noted, records_in
from ckpd_fast.adapt.layers.adapter import Adapter, changed, factors
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.new_weights import lacking, new_tokens, token_tables
from ckpd_fast.adapt.layers.sharding import whole as gathered
from ckpd_fast.adapt.layers.subclass import TOKENS, base_parameters, base_tensors, held


class OtherWeights:
    """All that has changed since `inject`, all that the base checkpoint lacks, and the `heads` that PEFT requires."""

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
        for owner, record in records_in(model):
            if "bias" in record.tensors and (record.tensors["bias"].replaces or (0,))[0] is None:
                self.added_biases[modules[owner]] = held(owner, "bias")
        added, known = set(map(id, self.added_biases.values())), noted(model)
        chosen = {id(tensor) for tensor, before in known if before.travels or before.has_changed(tensor)}
        # What lies outside the part that was injected, or was added later, has no record.
        unknown = {id(p) for p in parameters.values() if p.requires_grad} - {id(tensor) for tensor, _ in known}
        chosen |= unknown | {id(parameters[name]) for name in lacking(model)}
        adapted = {id(layer.parameter): (layer, adapter) for layer, adapter in injected}
        chosen |= self._take_tokens(model, chosen | set(adapted))

        for name, (owner, attribute) in base_tensors(model).items():
            tensor = held(owner, attribute)
            with_owner = not isinstance(tensor, nn.Parameter) and any(id(p) in chosen for p in owner.parameters(False))
            in_head = is_inside(name.rpartition(".")[0], heads)
            if id(tensor) not in added and (id(tensor) in chosen or with_owner or in_head):
                self.parameters.add(id(tensor))
                self.whole[name] = gathered(tensor)
                if id(tensor) in adapted and not adapted[id(tensor)][0].quantised:
                    layer, adapter = adapted[id(tensor)]
                    self.whole[name] = layer.layout.to_stored(_under_the_lora(layer, adapter, in_head)).to(tensor.dtype)
        self.parameters |= added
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
            if added and id(table) in taken:
                whole.add(id(table))
            if rows is None and (not added or id(table) in whole):
                continue
            self.token_tables.append(name)
            if id(table) not in self.tables:
                self.tables.add(id(table))
                tokens = sorted({*added, *(rows.tokens if rows else ())})
                values = gathered(table)[tokens]
                if rows:
                    values = values.to((trained := gathered(rows.first.rows)).dtype)
                    places = {token: place for place, token in enumerate(tokens)}
                    values[[places[token] for token in rows.tokens]] = trained
                self.tokens[name] = tokens, values
        return whole


def _under_the_lora(layer: Layer, adapter: Adapter, in_head: bool) -> Tensor:
    """W before all training. A head gets no LoRA, so its W is the trained one."""
    b, a, start = factors(adapter.tensors())
    if in_head or not adapter.origin:
        return changed(layer.weight, b, a, start) if in_head else layer.weight
    return changed(layer.weight, adapter.origin[0].to(b), adapter.origin[1].to(a), start)
