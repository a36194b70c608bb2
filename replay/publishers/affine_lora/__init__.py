"""Affine's live protocol: miners' batches train LoRA adapters, and each round's winner is folded into the head."""
