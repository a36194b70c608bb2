"""The files that Affine (Bittensor subnet 120) publishes."""
