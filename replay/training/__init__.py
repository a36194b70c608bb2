"""The maths of a GRPO step, as pure numpy functions on a Recipe and a Batch."""
