"""Teach a pretrained model new classes from a few images, without forgetting the old ones."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckpd_fast import ops
    from ckpd_fast.adapt import (
        Plan,
        Statistics,
        adapter_parameters,
        calibrate,
        decompose,
        disabled,
        eject,
        inject,
        load_adapter,
        merge,
        save_adapter,
        to_peft,
    )
    from ckpd_fast.learner import Learner
    from ckpd_fast.mamba import patch_mamba, unpatch_mamba
    from ckpd_fast.measure.profiling import profile
    from ckpd_fast.patching import dequantize, patch, quantize, unpatch

__version__ = "0.3.0"
__all__ = [
    "Learner",
    "Plan",
    "Statistics",
    "adapter_parameters",
    "calibrate",
    "decompose",
    "dequantize",
    "disabled",
    "eject",
    "inject",
    "load_adapter",
    "merge",
    "ops",
    "patch",
    "patch_mamba",
    "profile",
    "quantize",
    "save_adapter",
    "to_peft",
    "unpatch",
    "unpatch_mamba",
]

_HOMES = {"Learner": "learner", "patch_mamba": "mamba", "unpatch_mamba": "mamba", "profile": "measure.profiling"}
_HOMES |= dict.fromkeys(["dequantize", "patch", "quantize", "unpatch"], "patching")


def __getattr__(name: str) -> Any:
    # Loaded on first use: `ckpd info` should not pay for torch, nor users of the ops for Pillow and pydantic.
    if name in ("ops", "adapt"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'adapt')}"), name)
    raise AttributeError(f"module 'ckpd_fast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A program that has torch may go on to `torch.ops.ckpd_fast`, which this import fills.
if sys.modules.get("torch"):
    import_module(f"{__name__}.ops")
