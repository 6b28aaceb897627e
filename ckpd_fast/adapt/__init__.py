"""The method on any `nn.Module`: calibrate, decompose, inject, merge. Other packages import from here alone."""

from ckpd_fast.adapt._fused_projection import fused_projection
from ckpd_fast.adapt._inject import adapter_parameters, disabled, eject, inject, merge, train_adapters
from ckpd_fast.adapt._layers import find_layers, match
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt._quantize import Int8, dequantize, int8_layers, quantize, set_int8
from ckpd_fast.adapt._statistics import Statistics
from ckpd_fast.adapt.calibration.calibrate import calibrate
from ckpd_fast.adapt.decomposition.decompose import decompose
from ckpd_fast.adapt.decomposition.methods import METHODS, Method, register_method
from ckpd_fast.adapt.decomposition.scores import SCORES, register_score
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.peft_format import load_adapter, save_adapter

__all__ = [
    "METHODS",
    "SCORES",
    "Int8",
    "Method",
    "Plan",
    "Site",
    "Statistics",
    "adapter_parameters",
    "calibrate",
    "decompose",
    "dequantize",
    "disabled",
    "eject",
    "find_layers",
    "fused_projection",
    "inject",
    "int8_layers",
    "load_adapter",
    "match",
    "merge",
    "quantize",
    "register_method",
    "register_score",
    "save_adapter",
    "set_int8",
    "train_adapters",
]
