"""BIRD's evaluators and FINER-SQL's reward: their files and their rules."""
