"""A winner's batch: its shape, its rows, and the rules that admitted it."""
