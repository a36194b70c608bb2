"""Why a turn was RED. Nothing here bears on a verdict, so a field that is missing or malformed counts as absent.

answers     how the candidate's answers changed against the head's
margin      how far it was from each threshold
batch       what the turn says of its batch, and what was left out of it
greens      the same for the nearest GREEN turns
sections    all of that as parts of a report
"""
