"""The `"mamba"` backend: the CUDA kernels of mamba-ssm and causal-conv1d, from the `mamba` extra."""

from importlib import import_module
from typing import Any

import torch

from ckpd_fast.ops import _backends

MAMBA = "mamba"

_FUNCTIONS = {
    "selective_scan": ("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"),
    "causal_conv1d": ("causal_conv1d", "causal_conv1d_fn"),
}


def only_on_request() -> str:
    """Those kernels bring their own autograd, so they run beside our ops, where `"auto"` does not reach."""
    return "runs only on request"


def _refusal(module: str, device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs CUDA tensors"
    try:
        import_module(module)
    except ImportError as error:
        return f"install the `mamba` extra ({error})"
    return None


def run(op: str, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call that package's function for `op`, or raise ValueError with the reason that it cannot run."""
    module, function = _FUNCTIONS[op]
    _backends.choose(op, MAMBA, first.device, {MAMBA: lambda: _refusal(module, first.device)})
    return getattr(import_module(module), function)(first, *args, **kwargs)
