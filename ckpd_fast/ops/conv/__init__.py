"""The causal depthwise convolution."""

from ckpd_fast.ops.conv.op import causal_conv1d

__all__ = ["causal_conv1d"]
