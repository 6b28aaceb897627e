"""The `train` and `tokens` arguments of `inject`: which weights train beside the adapters."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from numbers import Integral

from torch import Tensor, nn

from ckpd_fast.adapt.injection.record import carry, take_note
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.bitsandbytes import bits_of
from ckpd_fast.adapt.layers.find import Layer
from ckpd_fast.adapt.layers.new_weights import fresh_head, new_heads, new_tokens, token_tables, vocabulary
from ckpd_fast.adapt.layers.sharding import refuse_sharded
from ckpd_fast.adapt.layers.subclass import TOKENS, base_parameters, held, set_child
from ckpd_fast.adapt.layers.token_rows import TokenRows

NEW = "new"


def choose(
    model: nn.Module, adapted: Collection[Layer], train: Sequence[str] | None, tokens: Sequence[int] | None
) -> None:
    """Begin the model's record, with these weights in it. Both arguments are checked before the model is changed."""
    parameters, new = base_parameters(model, aliases=True), train is None or train == NEW
    names = [*new_heads(model), *fresh_head(model)] if train is None or new else _matched(model, train)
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
    if rows and tables:
        refuse_sharded(model, "inject before fully_shard, for single tokens to train")

    if train == NEW and not (names or rows):
        warnings.warn('train: found no new head or tokens; name what should train, as in train=["fc"]', stacklevel=3)
    take_note(model)
    for name in names:
        path, _, attribute = name.rpartition(".")
        carry(model.get_submodule(path), attribute, trains=True)
    for owners in tables.values() if rows else ():
        add_tokens(owners, rows)


def add_tokens(owners: Sequence[nn.Module], tokens: Sequence[int], values: Tensor | None = None) -> None:
    """Train the rows `tokens` of the one table that `owners` share."""
    table = held(owners[0], "weight")
    first = TokenRows(table, tokens)
    if values is not None:
        first.rows.detach().copy_(values)
    for owner in owners:
        set_child(owner, TOKENS, first if owner is owners[0] else TokenRows(table, tokens, first))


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
