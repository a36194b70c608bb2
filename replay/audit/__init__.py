"""The audit of one training step, whoever published it."""
