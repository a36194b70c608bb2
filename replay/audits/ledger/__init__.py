"""The audit of a run's whole history."""
