"""The other libraries, called as their own documentation has it."""

import copy
import importlib
import os
import sys
import types
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

import torch

_REFERENCES = {
    "selective_scan_ref": "mamba_ssm.ops.selective_scan_interface",
    "mamba_inner_ref": "mamba_ssm.ops.selective_scan_interface",
    "selective_state_update_ref": "mamba_ssm.ops.triton.selective_state_update",
    "causal_conv1d_ref": "causal_conv1d.causal_conv1d_interface",
    "causal_conv1d_update_ref": "causal_conv1d.causal_conv1d_interface",
}


def reference_of(package, function=None):
    """A plain-PyTorch function of mamba-ssm or causal-conv1d, even without their kernels. None if not installed."""
    # The Makefile keeps its kernel-less copies off sys.path, where other libraries would take them for the real thing.
    if (found := PathFinder.find_spec(package, [*sys.path, str(Path(sys.prefix, "references"))])) is None:
        return None
    function = function or next(name for name, module in _REFERENCES.items() if module.startswith(package))
    # A bare stand-in for the package skips its __init__, which imports whole language models.
    stand_ins = {name: types.ModuleType(name) for name in (package, "selective_scan_cuda", "causal_conv1d_cuda")}
    stand_ins[package].__path__ = [str(Path(found.origin).parent)]
    missing = {name: stand_in for name, stand_in in stand_ins.items() if name not in sys.modules}
    sys.modules.update(missing)
    try:
        return getattr(importlib.import_module(_REFERENCES[function]), function)
    finally:
        for name in missing:
            del sys.modules[name]


def loop_scan(u, delta, A, B, C, D, delta_bias):
    """The fastest plain-PyTorch scan that we know: a loop over time, on inputs that are split once."""
    delta = torch.nn.functional.softplus(delta + delta_bias[:, None])
    steps = (x.permute(2, 0, 1).contiguous().unbind() for x in (delta, delta * u, B, C))
    h, ys = 0, []
    for step, drive, b, c in zip(*steps, strict=True):
        h = torch.exp(step[..., None] * A) * h + drive[..., None] * b[:, None]
        ys.append((c[:, None] @ h.mT)[:, 0])
    return torch.stack(ys, 2) + D[:, None] * u


def _steps(h, A, steps, drives, B, C):
    ys = []
    for step, drive, b, c in zip(steps, drives, B, C, strict=True):
        h = torch.exp(step[..., None] * A) * h + drive[..., None] * b[:, None]
        ys.append((h * c[:, None]).sum(-1))
    return h, torch.stack(ys)


@cache
def _fused_steps():
    return torch.compile(_steps, dynamic=False)


def compiled_scan(u, delta, A, B, C, D, delta_bias, steps=7):
    """The loop with every few steps fused by torch.compile. A whole sequence would take it many minutes to compile."""
    delta = torch.nn.functional.softplus(delta + delta_bias[:, None])
    h, ys = A.new_zeros(len(u), *A.shape, requires_grad=True), []
    fused = _fused_steps()
    for chunk in zip(*(x.permute(2, 0, 1).contiguous().split(steps) for x in (delta, delta * u, B, C)), strict=True):
        h, y = fused(h, A, *chunk)
        ys.append(y)
    return torch.cat(ys).permute(1, 2, 0) + D[:, None] * u


def jax_scan(inputs, grad):
    """A call that gives the output and gradients by XLA, in the layout that is its fastest with 16 states."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes three quarters of a GPU's memory
    import jax
    import jax.numpy as jnp

    def scan(u, delta, A, B, C, D, delta_bias):
        def advance(h, token):
            step, drive, b, c = token
            h = jnp.exp(step[:, None] * A.T) * h + drive[:, None] * b[..., None]
            return h, (h * c[..., None]).sum(1)

        delta = jax.nn.softplus(delta + delta_bias[:, None])
        tokens = [jnp.moveaxis(x, 2, 0) for x in (delta, delta * u, B, C)]
        first = jnp.zeros((len(u), *A.T.shape))
        y = jax.lax.scan(jax.checkpoint(advance, prevent_cse=False), first, tokens, unroll=4)[1]
        return jnp.moveaxis(y, 0, 2) + D[:, None] * u

    @jax.jit
    def both_passes(grad, *inputs):
        y, backward = jax.vjp(scan, *inputs)
        return y, *backward(grad)

    @cache
    def arrays():
        """Made at the first call, so that a JAX without this device counts as a peer that failed."""
        device = jax.devices(grad.device.type)[0]
        return [jax.device_put(x.detach().cpu().numpy(), device) for x in (grad, *inputs)]

    return lambda: jax.block_until_ready(both_passes(*arrays()))


class Corda:
    """PEFT's CorDA in either mode, on a copy of a model."""

    def __init__(self, model, layers, rank, mode="kpm"):
        from peft import LoraConfig
        from peft.tuners.lora.config import CordaConfig

        self.model, self.layers = copy.deepcopy(model), layers
        corda = CordaConfig(corda_method=mode)
        self.config = LoraConfig(r=rank, init_lora_weights="corda", target_modules=layers, corda_config=corda)

    def preprocess(self, images):
        """One image a call, as its hook requires. Each time starts afresh."""
        from peft.tuners.lora.corda import preprocess_corda

        def calibrate():
            with torch.no_grad():
                for image in images.split(1):
                    self.model(image)

        for name in self.layers:
            vars(self.model.get_submodule(name)).pop("eigens", None)
        preprocess_corda(self.model, self.config, run_model=calibrate)

    def product(self, name):
        """BA of one layer."""
        eigens = self.model.get_submodule(name).eigens
        return (eigens.U_WC * eigens.S_WC) @ eigens.V_WC.T
