"""Fold the adapters into the weights, drop them, or switch them off for a while."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.injection.record import noted, records_in
from ckpd_fast.adapt.layers import bitsandbytes
from ckpd_fast.adapt.layers.adapter import Adapter, changed, factors
from ckpd_fast.adapt.layers.arguments import listing
from ckpd_fast.adapt.layers.find import Layer, is_wrapped
from ckpd_fast.adapt.layers.fingerprint import fingerprint
from ckpd_fast.adapt.layers.sharding import is_sharded, refuse_sharded
from ckpd_fast.adapt.layers.subclass import SUFFIX, TOKENS, adapters_in, held, set_child, token_rows_in

_LOSS_WORTH_A_WARNING = 0.05
_REMEDY = "call save_adapter, and then load_adapter and merge on the original model"


def merge(model: nn.Module) -> Plan | None:
    """Add BA − B₀A₀ to every adapted weight, and restore the module types, `state_dict` keys and `requires_grad`.

    Heads and tokens that trained beside the adapters keep their training. Nothing changes if any merged weight would
    be NaN or infinite. Warns if half-precision or quantised weights round away much of the training.

    Returns:
        The plan with the trained factors, from which `inject` can resume, or None if there were no adapters.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> ckpd.inject(model, plan)
        >>> trained = ckpd.merge(model)
        >>> type(model[0]).__name__, trained.selected
        ('Linear', ['0'])
    """
    if not (injected := _removable(model)):
        return None
    if foreign := [layer.name for layer, _ in injected if is_wrapped(layer.parameter)]:
        raise ValueError(f"model: another library has quantised {listing(foreign, 4)}; {_REMEDY}")
    trained, start = {}, {}
    for layer, adapter in injected:
        b, a, first = factors(adapter.tensors())
        trained[layer.name] = b, a
        start[layer.name] = adapter.origin or (*(first or (torch.zeros_like(b), a)), fingerprint(layer.weight))
    _write_merged(injected)
    for owner, rows in token_rows_in(model):
        table = held(owner, "weight").detach()
        table.index_copy_(0, rows.indices, rows.first.rows.detach().to(table))
    _remove(model, keep_training=True)
    plan = injected[0][1].plan
    return replace(
        plan,
        # The names differ from the plan's if a wrapper around the injected model, or a part of it, is merged.
        selected=plan.selected if set(plan.selected) == set(trained) else list(trained),
        factors=trained,
        fingerprints={layer.name: fingerprint(layer.weight) for layer, _ in injected},
        start=start,
        guards={layer.name: adapter.guard.detach() for layer, adapter in injected if adapter.guard is not None},
    )


def eject(model: nn.Module) -> None:
    """Drop the adapters and their training, with that of the heads and tokens that trained beside them.

    Each of those weights is then, bit for bit, as `inject` found it.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> before = model(x)
        >>> ckpd.inject(model, plan, freeze=True)
        >>> ckpd.eject(model)
        >>> torch.equal(model(x), before)
        True
    """
    if _removable(model):
        _remove(model, keep_training=False)


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside the block, the adapted layers, and the heads and tokens that train beside them, are as before `inject`.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> before = model(x)
        >>> ckpd.inject(model, plan, freeze=True)
        >>> with ckpd.disabled(model):
        ...     torch.equal(model(x), before)
        True
    """
    children = [child for _, child in (*adapters_in(model), *token_rows_in(model)) if child.enabled]
    others = [(tensor, before) for tensor, before in noted(model) if before.original is not None and not before.hidden]
    if any(tensor.is_meta or (isinstance(tensor, nn.Parameter) and is_sharded(model)) for tensor, _ in others):
        raise ValueError("model: its trained head is sharded or offloaded, and cannot be set aside; use a second model")
    try:
        for child in children:
            child.enabled = False
        for tensor, before in others:
            before.hide(tensor)
        yield
    finally:
        for child in children:
            child.enabled = True
        for _, before in others:
            before.show()


def _removable(model: nn.Module) -> list[tuple[Layer, Adapter]]:
    if injected := adapters_in(model):
        refuse_sharded(model, _REMEDY)
    if absent := [layer.name for layer, _ in injected if layer.parameter.is_meta]:
        raise ValueError(
            f"model: the weights of {listing(absent)} are offloaded; inject or merge first, and offload afterwards"
        )
    return injected


def _remove(model: nn.Module, keep_training: bool) -> None:
    """Writes into no tensor, so that `undone_on_error` can undo it."""
    for layer, _ in adapters_in(model):
        set_child(layer.owner, layer.attribute + SUFFIX, None)
    for owner, _ in token_rows_in(model):
        set_child(owner, TOKENS, None)
    for owner, record in records_in(model, remove=True):
        for parameter in record.thaw:
            parameter.requires_grad_(True)
        for attribute, before in record.tensors.items():
            before.show()
            if before.replaces and not keep_training:
                owner._parameters[attribute] = before.replaces[0]
            if (tensor := held(owner, attribute)) is None:
                continue
            if before.original is not None and not (keep_training or before.replaces):
                tensor.data = before.original.to(tensor)
            if tensor.is_floating_point() and not is_wrapped(tensor):
                tensor.requires_grad_(before.trainable)
        for target, name, value, until_merge in reversed(record.settings):
            if until_merge or not keep_training:
                setattr(owner if target is None else target, name, value)
        for hook in record.hooks:
            hook.remove()


def _write_merged(injected: list[tuple[Layer, Adapter]]) -> None:
    """Every check and warning comes before the first write. Only one sum is held at a time, since all may not fit."""

    def sums() -> Iterator[tuple[Layer, Tensor, Tensor]]:
        for layer, adapter in injected:
            # Float64 factors keep a GPU from rounding their product to TF32.
            tensors = {name: x.double() for name, x in adapter.tensors().items()}
            yield layer, (weight := layer.weight), changed(weight, *factors(tensors))

    change, lost, remedy = 0.0, 0.0, ""
    for layer, weight, merged in sums():
        if not (rounded := merged.to(weight.dtype)).isfinite().all():
            raise ValueError(f"model: the adapter of layer {layer.name!r} has diverged to NaN or infinite values")
        if (layer.packed or weight.itemsize < 4) and (moved := float((merged - weight).square().sum())):
            rounded = bitsandbytes.rounded(layer.owner, merged) if layer.packed else rounded
            change, lost = change + moved, lost + float((merged - rounded).square().sum())
            remedy = _remedy(layer)
    if lost > _LOSS_WORTH_A_WARNING**2 * change:
        warnings.warn(remedy.format((lost / change) ** 0.5), RuntimeWarning, stacklevel=3)

    for layer, weight, merged in sums():
        if not layer.packed:
            layer.parameter.detach().copy_(layer.layout.to_stored(merged))
        elif not merged.equal(weight.to(merged)):  # packing again is not exact
            bitsandbytes.repack(layer.owner, merged)


def _remedy(layer: Layer) -> str:
    if layer.packed:
        return (
            "merge: quantising the weights again adds an error of {:.0%} of what was trained. To avoid it, call "
            "save_adapter in place of merge, then load_adapter and merge on the model loaded without quantisation"
        )
    return (
        f"merge: rounding to {layer.parameter.dtype} loses {{:.0%}} of what was trained. To keep it, call "
        "model.float() before merge, or inject the returned plan into a float32 copy of the original"
    )
