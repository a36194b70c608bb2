"""Judging a LoRA adapter and its fold, from an `Adaptation`."""
