"""Backbones, the projector, heads and losses. Internal: use them through `ckpd_fast.Learner`."""

from ckpd_fast.models.backbones import Backbone, load_backbone, rebuild_backbone

__all__ = ["Backbone", "load_backbone", "rebuild_backbone"]
