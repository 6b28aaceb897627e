"""The method on any `nn.Module`: calibrate, decompose, inject, merge."""

from ckpd_fast.adapt._calibrate import calibrate
from ckpd_fast.adapt._decompose import decompose
from ckpd_fast.adapt._inject import adapter_parameters, inject, merge
from ckpd_fast.adapt._plan import Plan
from ckpd_fast.adapt._statistics import Statistics

__all__ = ["Plan", "Statistics", "adapter_parameters", "calibrate", "decompose", "inject", "merge"]
