"""Adapters alone, as a folder in PEFT's LoRA format."""

from ckpd_fast.adapt.peft_format.load import load_adapter
from ckpd_fast.adapt.peft_format.save import save_adapter

__all__ = ["load_adapter", "save_adapter"]
