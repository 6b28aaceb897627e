"""The other libraries, called as their own documentation has it."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ckpd_fast.measure.suite.race import Skipped


def installed(package: str) -> Any:
    if not find_spec(package):
        raise Skipped(f"its peer, {package}, is not installed")
    return import_module(package)


def loop_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, delta_bias: Tensor) -> Tensor:
    """The fastest plain-PyTorch scan that we know: a loop over time, on inputs that are split once."""
    delta = torch.nn.functional.softplus(delta + delta_bias[:, None])
    steps = (x.permute(2, 0, 1).contiguous().unbind() for x in (delta, delta * u, B, C))
    h, ys = u.new_zeros(()), []
    for step, drive, b, c in zip(*steps, strict=True):
        h = torch.exp(step[..., None] * A) * h + drive[..., None] * b[:, None]
        ys.append((c[:, None] @ h.mT)[:, 0])
    return torch.stack(ys, 2) + D[:, None] * u


def mambapy_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, delta_bias: Tensor) -> Tensor:
    from mambapy.mamba import MambaBlock

    return MambaBlock.selective_scan(None, u.mT, nn.functional.softplus(delta.mT + delta_bias), A, B.mT, C.mT, D).mT


def _steps(h: Tensor, A: Tensor, steps: Tensor, drives: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    ys = []
    for step, drive, b, c in zip(steps, drives, B, C, strict=True):
        h = torch.exp(step[..., None] * A) * h + drive[..., None] * b[:, None]
        ys.append((h * c[:, None]).sum(-1))
    return h, torch.stack(ys)


@cache
def _fused_steps() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_steps, dynamic=False)


def compiled_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, delta_bias: Tensor, steps: int = 7
) -> Tensor:
    """The loop with every few steps fused by torch.compile. A whole sequence would take it many minutes to compile."""
    delta = torch.nn.functional.softplus(delta + delta_bias[:, None])
    h, ys = A.new_zeros(len(u), *A.shape, requires_grad=True), []
    fused = _fused_steps()
    for chunk in zip(*(x.permute(2, 0, 1).contiguous().split(steps) for x in (delta, delta * u, B, C)), strict=True):
        h, y = fused(h, A, *chunk)
        ys.append(y)
    return torch.cat(ys).permute(1, 2, 0) + D[:, None] * u


def jax_scan(inputs: Sequence[Tensor], grad: Tensor) -> Callable[[], object]:
    """A call that gives the output and gradients by XLA, in the layout that is its fastest with 16 states."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of a GPU's memory
    import jax
    import jax.numpy as jnp

    def scan(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, delta_bias: Any) -> Any:
        def advance(h: Any, token: Any) -> tuple[Any, Any]:
            step, drive, b, c = token
            h = jnp.exp(step[:, None] * A.T) * h + drive[:, None] * b[..., None]
            return h, (h * c[..., None]).sum(1)

        delta = jax.nn.softplus(delta + delta_bias[:, None])
        tokens = [jnp.moveaxis(x, 2, 0) for x in (delta, delta * u, B, C)]
        first = jnp.zeros((len(u), *A.T.shape))
        y = jax.lax.scan(jax.checkpoint(advance, prevent_cse=False), first, tokens, unroll=4)[1]
        return jnp.moveaxis(y, 0, 2) + D[:, None] * u

    @jax.jit
    def both_passes(grad: Any, *inputs: Any) -> tuple[Any, ...]:
        y, backward = jax.vjp(scan, *inputs)
        return y, *backward(grad)

    @cache
    def arrays() -> list[Any]:
        """Made at the first call, so that a JAX without this device counts as a peer that failed."""
        device = jax.devices(grad.device.type)[0]
        return [jax.device_put(x.detach().cpu().numpy(), device) for x in (grad, *inputs)]

    return lambda: jax.block_until_ready(both_passes(*arrays()))


class Corda:
    """PEFT's CorDA in either mode, on a copy of a model."""

    def __init__(self, model: nn.Module, layers: list[str], rank: int, mode: Any = "kpm") -> None:
        from peft import LoraConfig
        from peft.tuners.lora.config import CordaConfig

        self.model, self.layers = copy.deepcopy(model), layers
        corda = CordaConfig(corda_method=mode)
        self.config = LoraConfig(r=rank, init_lora_weights="corda", target_modules=layers, corda_config=corda)

    def preprocess(self, images: Any) -> None:
        """One image a call, as its hook requires. Each time starts afresh."""
        from peft.tuners.lora.corda import preprocess_corda

        def calibrate() -> None:
            with torch.no_grad():
                for image in images.split(1):
                    self.model(image)

        for name in self.layers:
            vars(self.model.get_submodule(name)).pop("eigens", None)
        preprocess_corda(self.model, self.config, run_model=calibrate)
