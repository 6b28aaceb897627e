"""The methods through which an adapted module's weights are saved, loaded and replaced.

A weight's key holds its trained value, once. Beside it are B and A, or the token rows, from which training resumes.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def weight_handling(base: Any, children: Mapping[str, str]) -> dict[str, Any]:
    """For a module with adapters. `children` names the adapter of each weight."""

    def save(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        base._save_to_state_dict(self, destination, prefix, keep_vars)
        for attribute, child in children.items():
            adapter, stored = self._modules[child], destination[prefix + attribute]
            if keep_vars:
                # Tracers ask for the tensors themselves.
                destination[f"{prefix}{child}.frozen"] = adapter.frozen
            elif not (stored.is_meta or adapter.b.is_meta):
                merged = adapter.layout.to_stored(adapter.merged(adapter.layout.to_matrix(stored)))
                destination[prefix + attribute] = merged.to(stored.dtype).contiguous()

    def load(self: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        plain = []
        for attribute, child in children.items():
            key, own = prefix + attribute, f"{prefix}{child}."
            if any(name.startswith(own) for name in state):
                _resume(self._modules[child], self._parameters[attribute], state, key, own)
            elif _fits(state.get(key), self._parameters[attribute]):
                plain.append((attribute, self._modules[child], own))
        base._load_from_state_dict(self, state, prefix, *arguments)
        for attribute, adapter, own in plain:
            adapter.rebase(self._parameters[attribute])
            state.update(adapter.state_dict(prefix=own, keep_vars=True))

    def assign(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        if name in children and isinstance(value, Tensor) and not value.is_meta:
            self._modules[children[name]].rebase(value)

    return {"_save_to_state_dict": save, "_load_from_state_dict": load, "__setattr__": assign}


def _resume(adapter: Any, stored: Tensor, state: dict[str, Any], key: str, own: str) -> None:
    """Prepare an adapter for the B and A in `state`. Loading itself reports the tensors that have other shapes."""
    b, a, trained = state.get(f"{own}b", adapter.b), state.get(f"{own}a", adapter.a), state.get(key)
    if stored.is_meta or not (_fits(b, adapter.b) and _fits(a, adapter.a)):
        return
    # Released versions saved W' too.
    frozen = state.pop(f"{own}frozen") if _fits(state.get(f"{own}frozen"), adapter.frozen) else None
    if _fits(trained, stored):
        if adapter.resume(stored, trained, b, a, frozen):
            # The original weight stays, for `eject`, `disabled` and `save_adapter`.
            state[key] = stored
    elif frozen is not None:
        adapter.resume(stored, stored, b, a, frozen)
    elif trained is None:
        warnings.warn(
            "load_state_dict: adapters' B and A without their layers' weights are right only under the plan that they "
            "were trained with. To keep adapters alone, use save_adapter and load_adapter",
            stacklevel=1,
        )


def table_handling(base: Any, child: str) -> dict[str, Any]:
    """For a token table whose trained rows are in `child`."""

    def save(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        base._save_to_state_dict(self, destination, prefix, keep_vars)
        rows, stored = self._modules[child], destination[f"{prefix}weight"]
        if not (keep_vars or stored.is_meta or rows.first.rows.is_meta):
            destination[f"{prefix}weight"] = rows.table_to_save(stored, destination)

    def load(self: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        rows, stored, key = self._modules[child], self._parameters["weight"], f"{prefix}weight"
        if _fits(state.get(key), stored) and not stored.is_meta:
            if state[key].data_ptr() != stored.data_ptr():
                rows.take_rows(state[key])
            for name, tensor in rows.state_dict(prefix=f"{prefix}{child}.").items():
                state.setdefault(name, tensor)
            # The original rows stay, for `eject` and `disabled`.
            state[key] = state[key].detach().to(stored).index_copy(0, rows.indices, stored.detach()[rows.indices])
        base._load_from_state_dict(self, state, prefix, *arguments)

    def assign(self: Any, name: str, value: Any) -> None:
        if name == "weight" and getattr(value, "read_from", None) == id(self._parameters["weight"]):
            return
        changed = name == "weight" and value is not self._parameters["weight"]
        base.__setattr__(self, name, value)
        if changed and isinstance(value, Tensor) and not value.is_meta:
            self._modules[child].take_rows(value)

    return {"_save_to_state_dict": save, "_load_from_state_dict": load, "__setattr__": assign}


def _fits(given: Any, own: Tensor) -> bool:
    return getattr(given, "shape", None) == own.shape
