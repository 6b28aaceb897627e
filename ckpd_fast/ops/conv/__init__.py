"""The causal depthwise convolution."""

from ckpd_fast.ops.conv.op import causal_conv1d
from ckpd_fast.ops.conv.update import causal_conv1d_update

__all__ = ["causal_conv1d", "causal_conv1d_update"]
