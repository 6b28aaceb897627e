"""Put a folder's heads, biases and tokens into a model, with the ties between weights that PEFT would leave."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.formats import config, names
from ckpd_fast.adapt.formats.folder import Contents
from ckpd_fast.adapt.injection.choice import add_tokens
from ckpd_fast.adapt.injection.record import carry, replace, set_attribute
from ckpd_fast.adapt.layers.find import Layer, find_layers
from ckpd_fast.adapt.layers.new_weights import token_tables, vocabulary
from ckpd_fast.adapt.layers.subclass import base_tensors, held

Place = tuple[nn.Module, str]
"""A module, and the attribute under which it holds a tensor."""


def fit_vocabulary(model: Any, contents: Contents, first: Any) -> Any:
    """Give the model the number of tokens that the adapter was trained with.

    Returns the tables' parameters from before any such resizing, which are `first` if an earlier adapter did one.
    """
    if not (tables := token_tables(model)) or not hasattr(model, "resize_token_embeddings"):
        return None
    if first:
        model.resize_token_embeddings(len(first[f"{next(iter(tables))}.weight"]), mean_resizing=False)
        for name, data in first.items():
            parameter = model.get_parameter(name)
            parameter.data = data.to(parameter)
    saved = [len(contents.tensors[key]) for name in tables if (key := f"{name}.weight") in contents.tensors]
    size = vocabulary(model)
    if (wanted := contents.notes.get("vocabulary") or next(iter(saved), size)) == size:
        return None
    first = {key: p.data for name, module in token_tables(model).items() for key, p in module.named_parameters(name)}
    model.resize_token_embeddings(wanted, mean_resizing=False)
    return first


class Unpacking:
    def __init__(self, model: nn.Module, folder: Path, contents: Contents) -> None:
        self._model, self._folder, self._contents = model, folder, contents
        self._places = base_tensors(model)
        self._tables = token_tables(model)
        settings = contents.config
        self._whole_modules = [
            *(settings.get("modules_to_save") or ()),
            *config.HEADS.get(settings.get("task_type", ""), ()),
        ]
        sharers: dict[int, list[Place]] = defaultdict(list)
        for place in dict.fromkeys(self._places.values()):
            sharers[id(held(*place))].append(place)
        self._sharers = {place: group for group in sharers.values() for place in group}
        """The places that hold the same tensor as each one in the base model, itself included."""

    def run(self, adapted: Collection[Layer]) -> None:
        whole = {name: tensor for name, tensor in self._contents.tensors.items() if name in self._places}
        for name, tensor in whole.items():
            self._fit_head(*self._places[name], tensor)
            self._check(name, tensor, held(*self._places[name]))
        copied = {self._places[name] for name in whole if names.is_inside(name.rpartition(".")[0], self._whole_modules)}
        tokens = self._tokens({layer.owner for layer in adapted})

        # In PEFT, a LoRA or a module's trained copy changes one user of a tied weight, and not the others.
        own = [(layer.owner, layer.attribute) for layer in adapted]
        own += [] if self._contents.config.get("ensure_weight_tying") else [p for p in self._sharers if p in copied]
        own += [(owners[0], "weight") for owners, _, _ in tokens if len(owners) == 1]
        for place in own:
            shared = held(*place)
            if isinstance(shared, nn.Parameter) and sum(held(*p) is shared for p in self._sharers.get(place, ())) > 1:
                replace(*place, shared)

        for name, tensor in whole.items():
            place = self._places[name]
            trains = self._trains(name, place in copied)
            for each in [place] if place in copied else [p for p in self._sharers[place] if p not in copied]:
                # PEFT often saves the embeddings as they are in the base model.
                if trains or not torch.equal(tensor.to(held(*each)), held(*each)):
                    carry(*each, trains, tensor)
        for owners, ids, rows in tokens:
            add_tokens(owners, ids, rows)

    def _trains(self, name: str, copied: bool) -> bool:
        if "trained" in self._contents.notes:
            return name in self._contents.notes["trained"]
        return copied or name.endswith("bias")

    def _fit_head(self, owner: nn.Module, attribute: str, given: Tensor) -> None:
        """Give a linear layer the folder's number of classes, and tell the model."""
        own = held(owner, attribute)
        resized = given.shape != own.shape and given.shape[1:] == own.shape[1:] and given.ndim == own.ndim
        if not (resized and isinstance(owner, nn.Linear) and own.is_floating_point() and not own.is_meta):
            return
        if owner in self._tables.values() or owner is not list(find_layers(self._model).values())[-1].owner:
            return
        replace(owner, attribute, given.to(own))
        classes, model = owner.out_features, self._model
        set_attribute(owner, "out_features", len(given))
        for name in ("num_labels", "num_classes"):
            if vars(model).get(name) == classes:
                set_attribute(model, name, len(given))
        if getattr(settings := vars(model).get("config"), "num_labels", None) == classes != len(given):
            labels = {index: f"LABEL_{index}" for index in range(len(given))}
            set_attribute(model, "id2label", labels, of=settings)
            set_attribute(model, "label2id", {label: index for index, label in labels.items()}, of=settings)

    def _check(self, name: str, given: Tensor, own: Tensor) -> None:
        if own.is_meta or own.is_floating_point() != given.is_floating_point():
            raise ValueError(f"{self._folder} replaces {name!r}, which this model holds offloaded or quantised")
        if given.shape != own.shape:
            raise ValueError(
                f"{self._folder} has {name!r} of shape {tuple(given.shape)}, where the model has {tuple(own.shape)}; "
                "build the model with the head that was trained"
            )

    def _tokens(self, adapted: Collection[nn.Module]) -> list[tuple[list[nn.Module], list[int], Tensor]]:
        """For each table with trained rows: the modules that use them, the tokens' ids and the rows."""
        ending, listed = f".{names.TOKEN_ROWS}", self._contents.config.get("trainable_token_indices") or {}
        found = {}
        for key, rows in self._contents.tensors.items():
            if key.endswith(ending):
                name = key.removesuffix(ending)
                ids = (
                    listed
                    if isinstance(listed, list)
                    else next((v for k, v in listed.items() if names.ends_in(name, [k])), [])
                )
                place = self._places.get(f"{name}.weight")
                table = None if place is None or place[0] in adapted else held(*place)
                if table is None or rows.shape != (len(ids), *table.shape[1:]) or not ids:
                    raise ValueError(f"{self._folder} has rows of tokens for {name!r} that do not fit this model")
                if max(ids) >= len(table):
                    raise ValueError(
                        f"{self._folder} has token {max(ids)}, and the model only {len(table)} tokens; call "
                        "resize_token_embeddings as for the training"
                    )
                found[self._places[f"{name}.weight"][0]] = ids, rows
        groups = {module: ([module], ids, rows) for module, (ids, rows) in found.items()}
        # The input table's rows also serve the modules that are tied to it, unless one of those has other tokens.
        if (first := next(iter(self._tables.values()), None)) in found:
            owners, ids, _ = groups[first]
            tied = [owner for owner, _ in self._sharers[first, "weight"] if owner is not first]
            if not any(module in adapted or (module in found and found[module][0] != ids) for module in tied):
                owners += tied
                groups = {module: group for module, group in groups.items() if module not in tied}
        return list(groups.values())
