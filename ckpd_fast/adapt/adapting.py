"""From a plan to an adapted model: one of ours, or one of PEFT's."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.formats import checkpoints, folder, names
from ckpd_fast.adapt.formats.save import contents_of
from ckpd_fast.adapt.injection.choice import choose
from ckpd_fast.adapt.injection.install import check_injectable, install, make_adapters
from ckpd_fast.adapt.injection.peft_guard import keep_guarded
from ckpd_fast.adapt.injection.removal import eject
from ckpd_fast.adapt.layers.arguments import check_type, listing
from ckpd_fast.adapt.layers.find import look_up
from ckpd_fast.adapt.layers.sharding import refuse_sharded
from ckpd_fast.adapt.layers.subclass import refuse_injected


def inject(
    model: nn.Module,
    plan: Plan,
    *,
    dropout: float = 0.0,
    freeze: bool = False,
    train: Sequence[str] | None = None,
    tokens: Sequence[int] | None = None,
) -> None:
    """Give each selected layer trainable factors B and A, in place. It applies W + BA − B₀A₀, so outputs stay the same.

    The selected layers' own weight and bias stop requiring gradients. Nothing changes if the plan does not fit the
    model. A plan from `merge` gives the trained outputs, on the merged model and on a copy of the original alike.

    Args:
        dropout: In train mode, the share of A's input that is dropped.
        freeze: Stop every other parameter from training too, except those of `train` and `tokens`.
        train: Glob patterns for modules or parameters that train whole. The default, or `"new"`, takes a head that
            the base checkpoint lacks and any added tokens. `[]` takes nothing.
        tokens: The ids of tokens whose rows of the embedding table and of the output layer train.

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
    refuse_injected(model)
    layers = look_up("plan", model, plan.selected)
    with torch.inference_mode(False):
        if adapters := make_adapters(layers, plan, dropout):
            choose(model, layers.values(), train, tokens)
            install(model, adapters, freeze)
            checkpoints.watch(model)


def to_peft(
    model: nn.Module,
    plan: Plan,
    *,
    dropout: float = 0.0,
    train: Sequence[str] | None = None,
    tokens: Sequence[int] | None = None,
) -> Any:
    """Wrap the model in a `PeftModel` whose LoRA starts from the plan, as `get_peft_model` would. It needs peft.

    The outputs stay the same, and so do the base weights, which PEFT's checkpoints therefore fit. Where the plan's B is
    not zero, the LoRA has twice its rank: one half learns against A₀, and the other against B₀. A guarded plan
    keeps its guard. The other arguments are those of `inject`.

    Example:
        >>> import torch
        >>> import ckpd_fast as ckpd
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(8, 16)), torch.randn(32, 8)
        >>> before = model(x)
        >>> wrapped = ckpd.to_peft(model, ckpd.decompose(model, ckpd.calibrate(model, [x]), rank=2, top_k=1))
        >>> type(wrapped).__name__, torch.equal(wrapped(x), before)
        ('PeftModel', True)
    """
    from peft import PeftModel

    refuse_sharded(model, "call to_peft before fully_shard")
    inject(model, plan, freeze=True, train=train, tokens=tokens)
    try:
        contents = contents_of(model, to_train=True)
    finally:
        eject(model)
    whole = contents.config.get("modules_to_save", ())
    if parts := [name for name in contents.notes["trained"] if not names.is_inside(name, whole)]:
        raise ValueError(f"train: PEFT trains only whole modules that share no weight, and not {listing(parts, 4)}")
    contents.config["lora_dropout"] = dropout
    with tempfile.TemporaryDirectory() as path:
        folder.write(Path(path), contents)
        wrapped = PeftModel.from_pretrained(model, path, is_trainable=True)
    for name, a in wrapped.named_parameters():
        if name.endswith(ending := ".lora_A.default.weight"):
            layer = names.from_key(name).removesuffix(ending)
            if (guard := plan.guards.get(layer, plan.guards.get(f"{layer}.in_proj"))) is not None:
                keep_guarded(a, guard.to(a.device))
    return wrapped
