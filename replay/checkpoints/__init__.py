"""Checkpoint ids, and reading and writing safetensors a slice at a time."""
