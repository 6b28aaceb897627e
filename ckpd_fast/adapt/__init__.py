"""The method on any `nn.Module`: calibrate, decompose, inject, merge. Other packages import from here alone."""

from ckpd_fast.adapt.adapting import inject, to_peft
from ckpd_fast.adapt.calibration.calibrate import calibrate
from ckpd_fast.adapt.calibration.statistics import Statistics
from ckpd_fast.adapt.decomposition.decompose import decompose
from ckpd_fast.adapt.decomposition.methods import METHODS, Method, register_method
from ckpd_fast.adapt.decomposition.plan import Plan
from ckpd_fast.adapt.decomposition.scores import SCORES, register_score
from ckpd_fast.adapt.decomposition.site import Site
from ckpd_fast.adapt.formats import old_pickles
from ckpd_fast.adapt.formats.load import load_adapter
from ckpd_fast.adapt.formats.save import save_adapter
from ckpd_fast.adapt.injection.install import adapter_parameters, train_adapters
from ckpd_fast.adapt.injection.removal import disabled, eject, merge
from ckpd_fast.adapt.layers.arguments import check_type, listing
from ckpd_fast.adapt.layers.find import Layer, find_layers, match
from ckpd_fast.adapt.layers.subclass import adapter_of, has_plain_forward, through_adapter

old_pickles.register()

__all__ = [
    "METHODS",
    "SCORES",
    "Layer",
    "Method",
    "Plan",
    "Site",
    "Statistics",
    "adapter_of",
    "adapter_parameters",
    "calibrate",
    "check_type",
    "decompose",
    "disabled",
    "eject",
    "find_layers",
    "has_plain_forward",
    "inject",
    "listing",
    "load_adapter",
    "match",
    "merge",
    "register_method",
    "register_score",
    "save_adapter",
    "through_adapter",
    "to_peft",
    "train_adapters",
]
