"""Regrading text-to-SQL runs as BIRD and FINER-SQL grade them."""
