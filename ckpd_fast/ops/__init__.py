"""Fast ops. Each has a plain-PyTorch reference and takes `backend="auto"`."""

from ckpd_fast.ops.adapter import adapter_linear
from ckpd_fast.ops.backends import last_choices, reference_only
from ckpd_fast.ops.blocks import attention
from ckpd_fast.ops.conv import causal_conv1d, causal_conv1d_update
from ckpd_fast.ops.covariance import accumulate_covariance
from ckpd_fast.ops.int8 import int8_linear
from ckpd_fast.ops.mamba_inner import mamba_inner_fn
from ckpd_fast.ops.scan import selective_scan, selective_scan_2d, selective_state_update
from ckpd_fast.ops.svd import batched_svd

__all__ = [
    "accumulate_covariance",
    "adapter_linear",
    "attention",
    "batched_svd",
    "causal_conv1d",
    "causal_conv1d_update",
    "int8_linear",
    "last_choices",
    "mamba_inner_fn",
    "reference_only",
    "selective_scan",
    "selective_scan_2d",
    "selective_state_update",
]
