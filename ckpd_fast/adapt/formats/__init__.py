"""Adapters on disk: PEFT's folders, checkpoints of a whole model, and what earlier releases stored."""
