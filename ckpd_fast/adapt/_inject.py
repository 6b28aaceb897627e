"""Put a plan's adapters into a model, and fold them back into its weights or drop them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckpd_fast.adapt import _bitsandbytes
from ckpd_fast.adapt._adapter import WRAP_LAST, Adapter
from ckpd_fast.adapt._arguments import check_type, listing
from ckpd_fast.adapt._fingerprint import fingerprint, matches, place_between
from ckpd_fast.adapt._layers import Layer, find_layers, look_up
from ckpd_fast.adapt._merging import write_merged
from ckpd_fast.adapt._packed_adapter import PackedAdapter
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt._subclass import adapter_of, attach, base_parameters, detach
from ckpd_fast.adapt.extras.choice import choose_extras
from ckpd_fast.adapt.extras.record import Extras

# Wide enough for the same model cast to bfloat16. Any B and A leave the outputs unchanged, so nothing needs it tighter.
_SAME_WEIGHT = 2e-2
_HALF = (torch.bfloat16, torch.float16)


def inject(
    model: nn.Module,
    plan: Plan,
    *,
    dropout: float = 0.0,
    freeze: bool = False,
    train: Sequence[str] | None = None,
    tokens: Sequence[int] | None = None,
) -> None:
    """Split each selected layer into a frozen W' = W − BA and trainable B and A, in place. Outputs stay the same.

    The selected layers' own weight and bias stop requiring gradients. Nothing changes if the plan does not fit the
    model. A plan from `merge` gives the trained outputs, on the merged model and on a copy of the original alike.

    Args:
        dropout: In train mode, the share of A's input that is dropped.
        freeze: Stop every other parameter from training too, except those of `train` and `tokens`.
        train: Glob patterns for modules or parameters that train whole, and that `save_adapter` saves. `"new"` takes
            the head that the checkpoint of a transformers or timm model lacked, and any added tokens.
        tokens: The ids of tokens whose rows of the embedding table and of the output layer train, and are saved.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> ckpd.inject(model, plan, freeze=True, train=["1"])
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        ['0.weight_adapter.b', '0.weight_adapter.a', '1.weight', '1.bias']
    """
    check_type("plan", plan, Plan)
    check_injectable(model, dropout)
    layers = look_up("plan", model, plan.selected)
    with torch.inference_mode(False):
        adapters = make_adapters(layers, plan, dropout)
        if adapters:
            install(model, adapters, freeze, choose_extras(model, layers.values(), train, tokens))


def check_injectable(model: nn.Module, dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout: expected at least 0 and below 1, got {dropout}")
    refuse_injected(model)
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError(f"model: it is already wrapped. {WRAP_LAST}")


def make_adapters(layers: Mapping[str, Layer], plan: Plan, dropout: float) -> list[tuple[Layer, Adapter]]:
    """Check the plan against each layer, and build its adapter. The model is not changed."""
    untrained = [_check_fit(layer, plan) for layer in layers.values()]
    return [
        (layer, (PackedAdapter if layer.packed else Adapter)(layer, plan, dropout, lacks))
        for layer, lacks in zip(layers.values(), untrained, strict=True)
    ]


def install(model: nn.Module, adapters: list[tuple[Layer, Adapter]], freeze: bool, extras: Extras) -> None:
    """Attach the adapters, and settle which parameters train."""
    first = adapters[0][1]
    first.extras = extras
    stopped = [p for layer, _ in adapters for p in (layer.parameter, layer.bias) if p is not None]
    if freeze:
        first.thaw = tuple(p for p in base_parameters(model).values() if p.requires_grad)
        stopped += first.thaw
    for layer, adapter in adapters:
        attach(layer, adapter)
    for parameter in stopped:
        # An optimizer would go on applying a gradient left from earlier training.
        parameter.requires_grad_(False).grad = None
    for parameter in extras.parameters():
        parameter.requires_grad_(True)
    extras.allow_training(model)


def merge(model: nn.Module) -> Plan | None:
    """Set W = W' + BA in every adapted layer, and restore its module type, `state_dict` keys and `requires_grad`.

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
    injected = adapters_in(model)
    if not injected:
        return None
    _refuse_offloaded(layer for layer, _ in injected)
    records = extras_in(model)
    for extras in records:
        extras.show()
    with torch.no_grad():
        start = {
            layer.name: (*adapter.first_factors(), fingerprint(adapter.first_weight(layer.weight)))
            for layer, adapter in injected
        }
        write_merged(injected)
    _remove(injected, records, keep_training=True)
    plan = injected[0][1].plan
    factors = {layer.name: (adapter.b.detach(), adapter.a.detach()) for layer, adapter in injected}
    return replace(
        plan,
        # The names differ from the plan's if a wrapper around the injected model, or a part of it, is merged.
        selected=plan.selected if set(plan.selected) == set(factors) else list(factors),
        factors=factors,
        fingerprints={layer.name: fingerprint(layer.weight) for layer, _ in injected},
        start=start,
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
    injected = adapters_in(model)
    _refuse_offloaded(layer for layer, _ in injected)
    _remove(injected, extras_in(model), keep_training=False)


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
    injected = adapters_in(model)
    _refuse_offloaded(layer for layer, _ in injected)
    switched = [adapter for _, adapter in injected if adapter.enabled]
    hidden = [extras for extras in extras_in(model) if extras.hide()]
    for adapter in switched:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in switched:
            adapter.enabled = True
        for extras in hidden:
            extras.show()


def adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    """B and A of every adapter, in the model's order, and then the heads and token rows that train beside them.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)), torch.randn(32, 8)
        >>> plan = ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, select=["0"])
        >>> ckpd.inject(model, plan)
        >>> [tuple(parameter.shape) for parameter in ckpd.adapter_parameters(model)]
        [(16, 2), (2, 8)]
    """
    injected = adapters_in(model)
    factors = [parameter for _, adapter in injected for parameter in (adapter.b, adapter.a)]
    return factors + [p for _, adapter in injected if adapter.extras for p in adapter.extras.parameters()]


def train_adapters(model: nn.Module) -> None:
    """Put the adapters alone in train mode, in which their dropout acts."""
    for _, adapter in adapters_in(model):
        adapter.train()


def refuse_injected(model: nn.Module) -> None:
    if injected := adapters_in(model):
        names = listing(layer.name for layer, _ in injected)
        raise ValueError(f"model: it already has adapters, in {names}; merge them first")


def adapters_in(model: nn.Module) -> list[tuple[Layer, Adapter]]:
    layers = find_layers(model, convolutions=True, embeddings=True).values()
    return [(layer, adapter) for layer in layers if (adapter := adapter_of(layer)) is not None]


def extras_in(model: nn.Module) -> list[Extras]:
    """One record for each part of the model that was injected."""
    return [adapter.extras for _, adapter in adapters_in(model) if adapter.extras is not None]


def _check_fit(layer: Layer, plan: Plan) -> bool:
    """Whether the plan is a trained one, and the layer is still as it was before that training."""
    name, weight = layer.name, layer.weight
    if name not in plan.factors:
        raise ValueError(f"plan: it selects layer {name!r} but has no factors for it")
    b, a = plan.factors[name]
    if b.ndim != 2 or a.ndim != 2 or (b.shape[0], a.shape[1]) != weight.shape or b.shape[1] != a.shape[0]:
        shapes = f"B {tuple(b.shape)} and A {tuple(a.shape)}"
        raise ValueError(f"plan: {shapes} do not fit layer {name!r}, whose weight is {tuple(weight.shape)}")
    if not (b.isfinite().all() and a.isfinite().all()):
        raise ValueError(f"plan: the factors of layer {name!r} have NaN or infinite values")
    if name not in plan.fingerprints:
        return name in plan.start
    expected, lacking = plan.fingerprints[name], 0.0
    if name in plan.start and expected.shape == weight.shape[:1]:
        original = plan.start[name][2]
        lacking = place_between(weight, expected, original)
        # Rounding to half precision or fewer bits blurs the place, so there the nearer end is taken.
        if 0.1 < lacking < 0.9 and not (
            layer.packed or any(weight.to(half).to(weight).equal(weight) for half in _HALF)
        ):
            raise ValueError(
                f"plan: layer {name!r} holds only part of its training; inject it into the original model or the "
                "merged one, or load the merged model's state_dict"
            )
        expected = original if lacking > 0.5 else expected
    if not matches(weight, expected, _bitsandbytes.SAME_WEIGHT if layer.packed else _SAME_WEIGHT):
        raise ValueError(f"plan: it was made for another weight in layer {name!r}; decompose this model")
    return lacking > 0.5


def _refuse_offloaded(layers: Iterable[Layer]) -> None:
    if absent := [layer.name for layer in layers if layer.parameter.is_meta]:
        raise ValueError(
            f"model: the weights of {listing(absent)} are offloaded; inject or merge first, and offload afterwards"
        )


def _remove(injected: list[tuple[Layer, Adapter]], records: list[Extras], keep_training: bool) -> None:
    for layer, adapter in injected:
        detach(layer)
        for parameter, trainable in zip((layer.parameter, layer.bias), adapter.was_trainable, strict=True):
            if parameter is not None:
                parameter.requires_grad_(trainable)
        for parameter in adapter.thaw:
            parameter.requires_grad_(True)
    for extras in records:
        extras.release(keep_training)
