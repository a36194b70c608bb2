"""A simulated publisher of Affine's LoRA rounds, written apart from the auditor so that each tests the other.

`run.Run` writes a site, `plans` says what happens in a round, `histories` holds whole runs, and `lies` and
`training_lies` the ways to cheat in one. Winners are really trained and folded. Outcomes and replies are made up,
within the rules. So are losers and KL figures, unless a plan has a loser trained or the run measures KL.
"""
