"""Folding LoRA adapters into an fp32 master, bit for bit and a block at a time."""
