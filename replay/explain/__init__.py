"""Decisions in plain words and as data. Nothing here bears on a verdict.

decision     why a gate said GREEN or RED, and how often chance alone would pass
noise        how a candidate's answers changed against the head's, and which changes chance explains
shortfalls   how far a loser was from each rule that it missed
figures      published numbers that only an explanation reads
defeat       changes and shortfalls, with what a publisher adds, as one explanation
"""

from replay.explain.decision import explain, how_often, section

__all__ = ["explain", "how_often", "section"]
