"""Checkpoints of a whole adapted model.

A `state_dict` is plain: W, and the adapter's tensors beside it. `save_pretrained` is how models are passed on, so it
writes the trained weight in place of W, and sets the adapter's `merged` to 1. Loading undoes that.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.formats import folder, migration, names
from ckpd_fast.adapt.formats.save import contents_of
from ckpd_fast.adapt.injection.record import record_of
from ckpd_fast.adapt.layers.adapter import CONSTANTS, Adapter, changed, factors
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.find import Layer, plain_name
from ckpd_fast.adapt.layers.sharding import is_shard, whole
from ckpd_fast.adapt.layers.subclass import SUFFIX, TOKENS, adapters_in, base_tensors, held, token_rows_in

State = dict[str, Any]


def watch(model: nn.Module, whole_model: bool = True) -> None:
    """The model's hook sees a whole checkpoint before anything is loaded. A layer's serves when only a part is."""
    owners = [layer.owner for layer, _ in adapters_in(model)] + [owner for owner, _ in token_rows_in(model)]
    for module in dict.fromkeys([model, *owners]):
        record_of(module).hooks.append(
            module.register_load_state_dict_pre_hook(_BeforeLoading(whole_model and module is model))
        )
    for kind in {type(module) for module in model.modules()}:
        _wrap_saving(kind)


class _BeforeLoading:
    def __init__(self, is_root: bool) -> None:
        self._is_root = is_root
        # The adapted model may be a part of the one that is saved, or come from a pickle.
        _wrap_saving(getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", object))

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeLoading, (self._is_root,)

    def __call__(self, model: nn.Module, state: State, prefix: str, metadata: State, *_: Any) -> None:
        if self._is_root:
            _rename(model, state, prefix)
            _complete_plain_model(model, state, prefix)
        for layer, adapter in adapters_in(model):
            key = _key(prefix, layer.owner_name, layer.attribute)
            _prepare(layer, adapter, state, key, metadata.get("assign_to_params_buffers", False))
        for name, owner in model.named_modules():
            if TOKENS in owner._modules:
                _prepare_table(owner, state, _key(prefix, name, "weight"))


def _key(prefix: str, module: str, attribute: str) -> str:
    return prefix + f"{module}.{attribute}".removeprefix(".")


def _rename(model: nn.Module, state: State, prefix: str) -> None:
    """transformers saves some models under the names of its earlier versions, and `Trainer` loads them as they are."""
    own = {_key(prefix, layer.owner_name, layer.attribute + SUFFIX) for layer, _ in adapters_in(model)}
    if any(key.endswith(f"{SUFFIX}.b") and key.removesuffix(".b") not in own for key in state):
        renamed, known = names.renaming(model), model.state_dict(prefix=prefix)
        for key in [key for key in state if key.startswith(prefix) and key not in known]:
            if (new := prefix + renamed(key.removeprefix(prefix))) in known or new.rpartition(".")[0] in own:
                state[new] = state.pop(key)


def _complete_plain_model(model: nn.Module, state: State, prefix: str) -> None:
    """All of a model's weights and no adapter: it is to compute as that model does, so the adapters start again."""
    places = base_tensors(model)
    given = {id(held(*place)) for name, place in places.items() if prefix + plain_name(name) in state}
    needed = {id(x) for place in places.values() if isinstance(x := held(*place), nn.Parameter)}
    if needed - given or any(f"{SUFFIX}." in key or f"{TOKENS}." in key for key in state):
        return
    for layer, adapter in adapters_in(model):
        own = {name: x.detach() for name, x in adapter.named_parameters()}
        own["b"] = torch.zeros_like(own["b"]) if adapter.b0 is None else own["b"]
        if adapter.b0 is not None:
            own["b0"], own["a0"] = (x.clone() for x in factors(own)[:2])
        key, adapter.origin = _key(prefix, plain_name(layer.owner_name), layer.attribute + SUFFIX), None
        state.update({f"{key}.{name}": x for name, x in own.items()})
    for name, owner in model.named_modules():
        if (rows := owner._modules.get(TOKENS)) is not None:
            key = _key(prefix, plain_name(name), "")
            state[f"{key}{TOKENS}.indices"] = rows.indices
            if rows.first is rows and f"{key}weight" in state:
                state[f"{key}{TOKENS}.rows"] = state[f"{key}weight"][rows.tokens].to(rows.rows.dtype)


def _prepare(layer: Layer, adapter: Adapter, state: State, key: str, assign: bool) -> None:
    """Bring one layer's entries to the plain form, and give the adapter the constants that they have."""
    prefix = f"{key}{SUFFIX}."
    given = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
    # Loading itself reports tensors of another shape.
    if not given or any(given.get(name, x).shape != x.shape for name, x in (("b", adapter.b), ("a", adapter.a))):
        return
    weight, own = state.get(key), layer.parameter
    if layer.packed or getattr(weight, "shape", None) != own.shape:
        weight = None
    if "merged" not in given and (weight is not None or layer.packed or "frozen" in given):
        given, weight = migration.from_first_layout(layer, adapter, given, weight)
    elif "merged" in given and whole(given["merged"]) > 0.5:
        if weight is None or not {"b", "a"} <= given.keys():
            raise RuntimeError(f"{key}: its adapter is in another file of the checkpoint; load all files as one dict")
        matrix, change = layer.layout.to_matrix(weight), factors(given)
        if own.is_meta or not migration.is_rounded(matrix, layer.weight, change):
            b, a, start = change
            weight = layer.layout.to_stored(changed(matrix, -b, a, start and (-start[0], start[1])).to(weight.dtype))
        else:
            weight = own.detach()
    elif weight is not None and weight.dtype != own.dtype and not (assign or own.is_meta or is_shard(own)):
        # A checkpoint in half precision must not take the digits of the original.
        weight = own.detach() if own.to(weight).equal(weight) else weight
    present = {name for name, _ in adapter.named_parameters()} - {"merged"}
    if missing := sorted(({"b", "a"} if "merged" in given else present) - given.keys()):
        raise RuntimeError(
            f"{key}: the checkpoint lacks its adapter's {listing(missing)}, without which the outputs are wrong. "
            f"Save every key that has {SUFFIX!r} in it, or use save_adapter. If this model has the very plan that was "
            "trained, load `model.state_dict() | checkpoint`"
        )
    for name in CONSTANTS:
        if getattr(given.get(name), "shape", None) != getattr(getattr(adapter, name), "shape", None):
            adapter.set_constant(name, None if name not in given else given[name].to(adapter.a.dtype))
    state.pop(f"{prefix}frozen", None)
    given["merged"] = torch.zeros_like(given.get("merged", given["b"].new_empty(1)))
    state.update({prefix + name: x for name, x in given.items()} | ({} if weight is None else {key: weight}))


def _prepare_table(owner: Any, state: State, key: str) -> None:
    """A table without its `indices` holds the trained rows. The original ones stay, for `eject` and `disabled`."""
    rows, own, prefix = owner._modules[TOKENS], held(owner, "weight"), key.removesuffix("weight") + TOKENS
    if f"{prefix}.indices" not in state and getattr(state.get(key), "shape", None) == own.shape and not own.is_meta:
        state[key] = state[key].to(own).index_copy(0, rows.indices, own.detach()[rows.indices])
        state[f"{prefix}.indices"] = rows.indices


def _wrap_saving(kind: type) -> None:
    """Wrap the class's `save_pretrained`, if it has one. For a model without adapters, the wrapper only passes on."""
    author = next((each for each in kind.__mro__ if inspect.isfunction(vars(each).get("save_pretrained"))), None)
    if author is None or hasattr(save := vars(author)["save_pretrained"], "keeps_training"):
        return

    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(save).bind(model, *arguments, **options)
        return _save_trained(save, call) if isinstance(model, nn.Module) else save(model, *arguments, **options)

    vars(save_pretrained)["keeps_training"] = True
    author.save_pretrained = save_pretrained  # type: ignore[attr-defined]


def _save_trained(save: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    model, path = list(call.arguments.values())[:2]
    if not (injected := adapters_in(model)):
        result = save(*call.args, **call.kwargs)
        folder.remove_embedded(Path(path))
        return result
    if "save_original_format" in call.signature.parameters:
        call.arguments.setdefault("save_original_format", False)  # see `_rename`
    if any(layer.quantised for layer, _ in injected):
        # The sum would not survive quantising. `from_pretrained` applies an adapter that lies beside the weights.
        contents = contents_of(model)
        result = save(*call.args, **call.kwargs)
        if call.arguments.get("is_main_process", True):
            folder.write(Path(path), contents._replace(notes=contents.notes | {"embedded": True}))
        return result
    if any(layer.parameter.is_meta for layer, _ in injected):
        raise ValueError("model: it is offloaded, so its trained weights cannot be written; use save_adapter")
    if (state := call.arguments.get("state_dict")) is not None:
        _fold(model, state := dict(state), "")
        call.arguments["state_dict"] = state
    with model.register_state_dict_post_hook(lambda module, state, prefix, _: _fold(module, state, prefix)):
        result = save(*call.args, **call.kwargs)
    folder.remove_embedded(Path(path))
    return result


def _fold(model: nn.Module, state: State, prefix: str) -> None:
    """Put the trained weights in place of the stored ones."""
    for layer, adapter in adapters_in(model):
        key = _key(prefix, plain_name(layer.owner_name), layer.attribute)
        keys = {name: f"{key}{SUFFIX}.{name}" for name, _ in adapter.named_parameters()}
        if {key, *keys.values()} <= state.keys():
            weight = layer.layout.to_matrix(whole(state[key]))
            weight = changed(weight, *factors({name: whole(state[each]) for name, each in keys.items()})).to(
                weight.dtype
            )
            state[key], state[keys["merged"]] = layer.layout.to_stored(weight).contiguous(), torch.ones(1)
    # Tied modules get one tensor, by which transformers knows to write it once.
    tables: dict[nn.Module, Tensor] = {}
    for name, owner in model.named_modules():
        key = _key(prefix, plain_name(name), "")
        if (rows := owner._modules.get(TOKENS)) is not None and state.pop(f"{key}{TOKENS}.indices", None) is not None:
            if rows.first not in tables:
                trained = state.get(f"{key}{TOKENS}.rows", rows.first.rows)
                tables[rows.first] = whole(state[f"{key}weight"]).clone()
                tables[rows.first][rows.tokens] = whole(trained).to(tables[rows.first])
            state[f"{key}weight"] = tables[rows.first]
