"""What a block costs on a CPU once its linear layers run in int8: attention, activations, norms and dropout."""

from ckpd_fast.ops.blocks.attending import attention, attention_refusal
from ckpd_fast.ops.blocks.pointwise import ACTIVATIONS, activation, dropout_mask, rms_norm

__all__ = ["ACTIVATIONS", "activation", "attention", "attention_refusal", "dropout_mask", "rms_norm"]
