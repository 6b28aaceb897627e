"""The other libraries, called as their own documentation has it."""

import copy
import importlib
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path
from unittest.mock import patch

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


class Corda:
    """PEFT's CorDA in either mode, on a copy of a model."""

    def __init__(self, model, layers, rank, mode="kpm"):
        from peft import LoraConfig
        from peft.tuners.lora.config import CordaConfig

        self.model, self.layers = copy.deepcopy(model), layers
        corda = CordaConfig(corda_method=mode)
        self.config = LoraConfig(r=rank, init_lora_weights="corda", target_modules=layers, corda_config=corda)

    def preprocess(self, images, around_decomposition=lambda decompose: decompose):
        """One image a call, as its hook requires."""
        from peft.tuners.lora import corda

        def replay():
            with torch.no_grad():
                for image in images.split(1):
                    self.model(image)

        with patch.object(corda, "collect_eigens", around_decomposition(corda.collect_eigens)):
            corda.preprocess_corda(self.model, self.config, run_model=replay)

    def product(self, name):
        """BA of one layer."""
        eigens = self.model.get_submodule(name).eigens
        return (eigens.U_WC * eigens.S_WC) @ eigens.V_WC.T
