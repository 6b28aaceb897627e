"""The adapted linear layer."""

from ckpd_fast.ops.adapter.merged import many_tokens
from ckpd_fast.ops.adapter.op import adapter_linear

__all__ = ["adapter_linear", "many_tokens"]
