"""Streams layers forward and backward. Owns memory, summation order, ranks and resume."""
