"""The audit of one training turn."""
