"""Why a miner's entry lost. Nothing here bears on a verdict, so a field that is missing or malformed counts as absent.

answers   how one model's outcomes differ from another's
entry     an entry that did not win its round
retest    a winner that was not confirmed
"""
