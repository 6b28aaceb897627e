"""A transformers Mamba model on our ops, beside its stock path and `use_mambapy`. The blocks are mamba-130m's."""

import copy
from functools import partial

import pytest
import torch

import ckpd_fast as ckpd
from bench.harness import Peer
from ckpd_fast.ops.probe import relative_error

transformers = pytest.importorskip("transformers")


def train(model, ids):
    output = model.train()(ids, use_cache=False).last_hidden_state
    return torch.autograd.grad(output.square()[..., ::2].mean(), list(model.parameters()))[-2]


@torch.no_grad()
def prompt(model, ids):
    return model.eval()(ids, use_cache=True).last_hidden_state


@torch.no_grad()
def decode(model, ids):
    output = model.eval()(ids[:, :1], use_cache=True)
    name, cache = next((key, value) for key, value in output.items() if not isinstance(value, torch.Tensor))
    for token in ids[:, 1:].split(1, dim=1):
        output = model(token, use_cache=True, **{name: cache})
    return output.last_hidden_state


@pytest.mark.parametrize(("work", "batch", "length"), [(train, 2, 128), (prompt, 1, 256), (decode, 1, 16)])
def test_model(compare, device, work, batch, length):
    config = transformers.MambaConfig(vocab_size=256, hidden_size=768, state_size=16, num_hidden_layers=2)
    stock, ids = transformers.MambaModel(config).to(device), torch.randint(256, (batch, length), device=device)
    ours, parallel = copy.deepcopy(stock), copy.deepcopy(stock)
    ckpd.patch_mamba(ours)
    for layer in parallel.layers:
        layer.mixer.use_mambapy = True
    expected, target = work(parallel, ids), f"mamba {work.__name__}"
    compare(
        f"{work.__name__.capitalize()}: 2 blocks of width 768, batch {batch}, {length} tokens",
        ours=partial(work, ours, ids),
        error=lambda found: relative_error(found, expected),
        tolerance=1e-3,
        peers={
            "stock": Peer(partial(work, stock, ids), target),
            "use_mambapy": Peer(partial(work, parallel, ids), target),
        },
    )
