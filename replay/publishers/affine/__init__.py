"""Affine (Bittensor subnet 120) under its first protocol: turns, their gates, and the ledger that pays for them."""
