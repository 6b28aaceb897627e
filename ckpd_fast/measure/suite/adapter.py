"""The adapted layer at ViT-B's shapes, against PEFT's LoRA layer and a plain `nn.Linear`."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ckpd_fast import adapt
from ckpd_fast.measure.suite.peers import installed
from ckpd_fast.measure.suite.race import Bench, Case, Peer, named
from ckpd_fast.ops.probe import relative_error
from ckpd_fast.runtime import autocast

Shape = tuple[int, int, int]
"""d_out, d_in and the rank."""
_SHAPES = [(3072, 768, 128), (768, 3072, 256)]


def cases(bench: Bench) -> Iterator[Case]:
    # The `cifar100` preset gives its adapters 32 images of 197 tokens.
    many = 197 * (32 if bench.on_gpu or not bench.quick else 4)
    for dtype in bench.dtypes:
        yield from (partial(_training, bench, dtype, many, shape) for shape in _SHAPES)
        yield partial(_training, bench, dtype, 16, _SHAPES[0])
        yield from (partial(_forward, bench, dtype, many, shape) for shape in _SHAPES)


def _layers(bench: Bench, dtype: torch.dtype, tokens: int, shape: Shape) -> tuple[nn.Module, nn.Module, Tensor, str]:
    """A plain layer in `dtype`, ours with the same function and the paper's split, an input, and their label."""
    d_out, d_in, rank = shape
    plain = nn.Sequential(nn.Linear(d_in, d_out)).to(bench.device, dtype).requires_grad_(False)
    ours, factors = copy.deepcopy(plain), (0.02 * torch.randn(d_out, rank), 0.02 * torch.randn(rank, d_in))
    adapt.inject(ours, adapt.Plan({}, ["0"], {"0": factors}))
    x = torch.randn(tokens, d_in, device=bench.device).to(dtype)
    return plain, ours, x, f"{tokens} tokens, {d_in} → {d_out}, r = {rank}, {named(dtype)}"


def _training(bench: Bench, dtype: torch.dtype, tokens: int, shape: Shape) -> None:
    peft = installed("peft")
    plain, ours, x, label = _layers(bench, dtype, tokens, shape)
    # As `get_peft_model` has it: float32 factors on a base of any dtype.
    lora = peft.get_peft_model(copy.deepcopy(plain), peft.LoraConfig(r=shape[2], target_modules=["0"])).base_model.model
    grad = torch.randn(tokens, shape[0], device=bench.device).to(dtype)
    x.requires_grad_()

    def step(layer: nn.Module) -> tuple[Tensor, ...]:
        with autocast(named(dtype), bench.device):
            y = layer(x)
        return torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], grad)

    def error(gradients: Sequence[Tensor]) -> float:
        b, a = (factor.detach().double() for factor in adapt.adapter_parameters(ours))
        dy, rows = grad.double(), x.detach().double()
        exact = dy[:16] @ plain.get_parameter("0.weight").double(), dy.T @ (rows @ a.T), (dy @ b).T @ rows
        return max(map(relative_error, (gradients[0][:16], *gradients[1:]), exact))

    few = tokens == 16
    bench.compare(
        f"Forward and backward: {label}",
        ours=partial(step, ours),
        error=error,
        tolerance=1e-5 if dtype == torch.float32 else 2e-2,
        peers={
            "PEFT LoRA": Peer(partial(step, lora), "adapter few" if few else "adapter"),
            "PEFT LoRA, compiled": bench.compiled(
                lambda: Peer(partial(step, torch.compile(lora)), "adapter few" if few else "adapter compiled")  # type: ignore[arg-type]
            ),
        },
        flops=4 * tokens * shape[0] * shape[1] + 8 * tokens * shape[2] * sum(shape[:2]),
        dtype=dtype,
    )


@torch.no_grad()
def _forward(bench: Bench, dtype: torch.dtype, tokens: int, shape: Shape) -> None:
    plain, ours, x, label = _layers(bench, dtype, tokens, shape)
    bench.compare(
        f"Forward: {label}",
        ours=partial(ours, x),
        error=lambda y: relative_error(y[:16], copy.deepcopy(plain).double()(x[:16].double())),
        tolerance=1e-5 if dtype == torch.float32 else 2e-2,
        peers={"nn.Linear": Peer(partial(plain, x), "adapter forward")},
        flops=2 * tokens * shape[0] * shape[1],
        dtype=dtype,
    )
