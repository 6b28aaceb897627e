"""A transformers Mamba model on our ops, beside its stock path and `use_mambapy`. The blocks are mamba-130m's."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ckpd_fast.mamba import patch_mamba
from ckpd_fast.measure.suite.peers import installed
from ckpd_fast.measure.suite.race import Bench, Case, Peer
from ckpd_fast.ops.probe import relative_error


def cases(bench: Bench) -> Iterator[Case]:
    shorter = 8 if bench.quick else 1
    yield partial(_race, bench, "train", _train, 2, 128 // shorter)
    yield partial(_race, bench, "prompt", _prompt, 1, 256 // shorter)
    yield partial(_race, bench, "decode", _decode, 1, 16)


def _train(model: Any, ids: Tensor) -> Tensor:
    output = model.train()(ids, use_cache=False).last_hidden_state
    return torch.autograd.grad(output.square()[..., ::2].mean(), list(model.parameters()))[-2]


@torch.no_grad()
def _prompt(model: Any, ids: Tensor) -> Tensor:
    return model.eval()(ids, use_cache=True).last_hidden_state


@torch.no_grad()
def _decode(model: Any, ids: Tensor) -> Tensor:
    output = model.eval()(ids[:, :1], use_cache=True)
    name, cache = next((key, value) for key, value in output.items() if not isinstance(value, Tensor))
    for token in ids[:, 1:].split(1, dim=1):
        output = model(token, use_cache=True, **{name: cache})
    return output.last_hidden_state


def _race(bench: Bench, name: str, work: Callable[[Any, Tensor], Tensor], batch: int, length: int) -> None:
    transformers = installed("transformers")
    config = transformers.MambaConfig(vocab_size=256, hidden_size=768, state_size=16, num_hidden_layers=2)
    stock = transformers.MambaModel(config).to(bench.device)
    ids = torch.randint(256, (batch, length), device=bench.device)
    ours, parallel = copy.deepcopy(stock), copy.deepcopy(stock)
    patch_mamba(ours)
    for layer in parallel.layers:
        layer.mixer.use_mambapy = True
    expected, target = work(stock, ids), f"mamba {name}"
    bench.compare(
        f"{name.capitalize()}: 2 blocks of width 768, batch {batch}, {length} tokens",
        ours=partial(work, ours, ids),
        error=lambda found: relative_error(found, expected),
        tolerance=1e-3,
        peers={
            "stock": Peer(partial(work, stock, ids), target),
            "use_mambapy": Peer(partial(work, parallel, ids), target) if find_spec("mambapy") else "not installed",
        },
    )
