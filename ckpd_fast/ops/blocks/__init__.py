"""Attention and GELU on a CPU, which are most of what a block costs once its linear layers run in int8."""

from ckpd_fast.ops.blocks.routing import FastBlocks

__all__ = ["FastBlocks"]
