"""Fast ops. Each has a plain-PyTorch reference and takes `backend="auto"`."""

from ckpd_fast.ops._backends import last_choices, reference_only

__all__ = ["last_choices", "reference_only"]
