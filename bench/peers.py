"""Other libraries as oracles for the tests. `ckpd_fast/measure/suite/peers.py` has those that are timed."""

import importlib
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path

from ckpd_fast.measure.suite import peers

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


class Corda(peers.Corda):
    def product(self, name):
        """BA of one layer."""
        eigens = self.model.get_submodule(name).eigens
        return (eigens.U_WC * eigens.S_WC) @ eigens.V_WC.T
