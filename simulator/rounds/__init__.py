"""A simulated publisher of Affine's LoRA rounds, written apart from the auditor so that each tests the other.

`run.Run` writes a site, `plans` says what happens in a round, `histories` holds whole runs and `lies` the ways to
cheat in one. Winners are really trained and folded. Losers, outcomes, replies and KL figures are made up, within
the rules.
"""
