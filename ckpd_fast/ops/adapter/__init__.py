"""The adapted linear layer."""

from ckpd_fast.ops.adapter.merged import many_tokens
from ckpd_fast.ops.adapter.op import adapter_linear, check_start
from ckpd_fast.ops.adapter.reference import Start, joined

__all__ = ["Start", "adapter_linear", "check_start", "joined", "many_tokens"]
