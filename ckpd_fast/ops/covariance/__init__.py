"""Streaming second moments of a layer's rows."""

from ckpd_fast.ops.covariance.op import accumulate_covariance, accumulate_cross

__all__ = ["accumulate_covariance", "accumulate_cross"]
