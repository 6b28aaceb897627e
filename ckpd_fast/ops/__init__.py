"""Fast ops. Each has a plain-PyTorch reference and takes `backend="auto"`."""

from ckpd_fast.ops._adapter import adapter_linear
from ckpd_fast.ops._backends import last_choices, reference_only
from ckpd_fast.ops._covariance import accumulate_covariance

__all__ = ["accumulate_covariance", "adapter_linear", "last_choices", "reference_only"]
