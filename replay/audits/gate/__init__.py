"""The audit of one GREEN or RED decision."""
