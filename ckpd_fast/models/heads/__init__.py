"""Heads turn the backbone's tokens into one cosine for each class."""

from ckpd_fast.models.heads.base import ClassStatistics, Head, Targets
from ckpd_fast.models.heads.etf import EtfHead, EtfSettings
from ckpd_fast.models.heads.prototype import PrototypeHead, PrototypeSettings

__all__ = ["ClassStatistics", "EtfHead", "EtfSettings", "Head", "PrototypeHead", "PrototypeSettings", "Targets"]
