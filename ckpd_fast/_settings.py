"""An import path of the first release, kept for the programs that use it."""

from ckpd_fast.config.trees import flatten

__all__ = ["flatten"]
