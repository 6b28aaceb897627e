"""The linear layer on int8 frozen weights."""

from ckpd_fast.ops.int8.loss import cross_entropy
from ckpd_fast.ops.int8.native import refusal
from ckpd_fast.ops.int8.op import int8_linear
from ckpd_fast.ops.int8.packing import release

__all__ = ["cross_entropy", "int8_linear", "refusal", "release"]
