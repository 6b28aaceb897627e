"""The linear layer on int8 frozen weights."""

from ckpd_fast.ops.int8.op import int8_linear
from ckpd_fast.ops.int8.packing import release

__all__ = ["int8_linear", "release"]
