"""A whole ViT-B/16 with PEFT's LoRA of rank 16 in every layer, before and after `patch`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpd_fast import patching
from ckpd_fast.measure.suite.peers import installed
from ckpd_fast.measure.suite.race import Bench, Case, Peer, named
from ckpd_fast.measure.suite.vit import stand_in, textures
from ckpd_fast.runtime import autocast

_RANK = 16


def cases(bench: Bench) -> Iterator[Case]:
    yield partial(_step, bench, *((12, 32) if bench.on_gpu else (1, 2) if bench.quick else (2, 8)))


def _stepper(model: nn.Module, images: Tensor, target: Tensor, precision: str) -> Callable[[], Tensor]:
    trained = [p for p in model.parameters() if p.requires_grad]
    # At a learning rate of 0 every call does the same work from the same weights.
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        with autocast(precision, images.device):
            loss = F.mse_loss(model(images).float(), target)
        loss.backward()
        optimizer.step()
        return torch.cat([p.grad.flatten() for p in trained if p.grad is not None])

    return step


def _compiled_by_block(model: Any) -> nn.Module:
    """The blocks share one compilation, which takes a twelfth of the time."""
    model = copy.deepcopy(model)
    for block in model.blocks:
        block.compile()
    return model


def _step(bench: Bench, blocks: int, count: int) -> None:
    peft = installed("peft")
    model = stand_in(blocks, bench.device)
    seen, images = textures(2 * count).to(bench.device).chunk(2)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    lora = peft.inject_adapter_in_model(peft.LoraConfig(r=_RANK, target_modules=layers), model)
    stepper = partial(_stepper, images=images, target=torch.randn(count, 768, device=bench.device))
    expected = stepper(lora, precision="fp32")().double()
    # A CPU's own precision is fp32, and its peers also try bf16. On a GPU all have a base in bf16.
    precisions = [named(dtype) for dtype in bench.dtypes[-1 if bench.on_gpu else 0 :]]
    for parameter in lora.parameters() if precisions[0] == "bf16" else ():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    ours, key = copy.deepcopy(lora), "model step" if bench.on_gpu else "int8 step"
    with autocast(precisions[0], bench.device):
        patching.patch(ours, [seen])
    peers: dict[str, Peer | str] = {
        f"PEFT LoRA in {precision}": Peer(stepper(lora, precision=precision), key) for precision in precisions
    }
    peers[f"PEFT LoRA in {precisions[-1]}, compiled"] = bench.compiled(
        lambda: Peer(stepper(_compiled_by_block(lora), precision=precisions[-1]), key)
    )
    bench.compare(
        f"Training step of ViT-B/16, {blocks} blocks, {count} images, rank {_RANK} in every layer, random weights",
        ours=stepper(ours, precision=precisions[0]),
        error=lambda gradient: 1 - F.cosine_similarity(gradient.double(), expected, 0),
        tolerance=5e-2,
        peers=peers,
    )
