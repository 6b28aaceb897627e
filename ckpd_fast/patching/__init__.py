"""Our kernels inside any model, in place. Other packages import from here alone."""

from ckpd_fast.patching.apply import patch, unpatch
from ckpd_fast.patching.linear import Int8, int8_of
from ckpd_fast.patching.quantizing import dequantize, quantize
from ckpd_fast.patching.report import PatchReport

__all__ = ["Int8", "PatchReport", "dequantize", "int8_of", "patch", "quantize", "unpatch"]
