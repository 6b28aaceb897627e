"""The `train` and `tokens` arguments of `inject`: which weights train beside the adapters."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from numbers import Integral

from torch import nn

from ckpd_fast.adapt._arguments import listing
from ckpd_fast.adapt._bitsandbytes import bits_of
from ckpd_fast.adapt._layers import Layer
from ckpd_fast.adapt._subclass import base_parameters
from ckpd_fast.adapt.extras.new_weights import new_heads, new_tokens, token_tables, vocabulary
from ckpd_fast.adapt.extras.record import Extras, held

NEW = "new"


def choose_extras(
    model: nn.Module,
    adapted: Collection[Layer],
    train: Sequence[str] | None,
    tokens: Sequence[int] | None,
) -> Extras:
    """Both arguments are checked before the model is changed."""
    extras, parameters = Extras(), base_parameters(model, aliases=True)
    new = train == NEW
    names = list(new_heads(model)) if new else _matched(model, [] if train is None else train)
    taken = {id(layer.parameter) for layer in adapted}
    names = [name for name in names if id(parameters[name]) not in taken]
    taken |= {id(parameters[name]) for name in names}

    tables = defaultdict(list)
    if tokens is not None or new:
        for module in token_tables(model).values():
            table = held(module, "weight")
            usable = table is not None and not table.is_meta and not bits_of(type(module))
            if usable and id(table) not in taken:
                tables[id(table)].append(module)
    rows = _checked(model, tokens) if tokens is not None else new_tokens(model) if tables else []

    if new and not (names or rows):
        warnings.warn('train: found no new head or tokens; name what should train, as in train=["fc"]', stacklevel=3)
    for name in names:
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        extras.carry(owner, attribute, trains=True)
        # A normalisation's running statistics change as it trains.
        for buffer, value in owner._buffers.items():
            if value is not None and buffer not in owner._non_persistent_buffers_set:
                extras.carry(owner, buffer, trains=False)
    for owners in tables.values() if rows else ():
        extras.add_tokens(owners, rows)
    return extras


def _matched(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The parameters whose name, or the name of a module around them, matches a pattern."""
    if isinstance(patterns, str) or not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(f"train: expected {NEW!r} or a list of glob patterns, got {patterns!r}")
    packed = {id(module.weight) for module in model.modules() if bits_of(type(module))}
    parameters = {
        name: parameter
        for name, parameter in base_parameters(model, aliases=True).items()
        if parameter.is_floating_point() and not parameter.is_meta and id(parameter) not in packed
    }
    matched = set()
    for pattern in patterns:
        hits = {name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not hits:
            last = listing(reversed(parameters), 6)
            raise ValueError(
                f"train: {pattern!r} matches no parameter that can train; the model's last ones are {last}"
            )
        matched |= hits
    return [name for name in parameters if name in matched]


def _checked(model: nn.Module, tokens: Sequence[int]) -> list[int]:
    if not isinstance(tokens, Sequence) or not all(isinstance(token, Integral) for token in tokens):
        raise TypeError(f"tokens: expected a list of token ids, got {tokens!r}")
    if tokens and (size := vocabulary(model)) is None:
        raise ValueError("tokens: the model has no get_input_embeddings() that gives an nn.Embedding; use train=")
    if outside := [token for token in tokens if not 0 <= token < (size or 0)]:
        raise ValueError(f"tokens: the model has {size} tokens, so no id {outside[0]}; resize its embeddings first")
    return sorted(set(map(int, tokens)))
