"""Teach a pretrained model new classes from a few images, without forgetting the old ones."""

from typing import TYPE_CHECKING, Any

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
)
from ckpd_fast.mamba import patch_mamba, unpatch_mamba

if TYPE_CHECKING:
    from ckpd_fast.learner import Learner

__version__ = "0.1.0"
__all__ = [
    "Learner",
    "Plan",
    "Statistics",
    "adapter_parameters",
    "calibrate",
    "decompose",
    "disabled",
    "eject",
    "inject",
    "load_adapter",
    "merge",
    "ops",
    "patch_mamba",
    "save_adapter",
    "unpatch_mamba",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use: those who only want the ops should not pay for Pillow and pydantic.
    if name == "Learner":
        from ckpd_fast.learner import Learner

        return Learner
    raise AttributeError(f"module 'ckpd_fast' has no attribute {name!r}")
