"""The checks of a step whose publisher shows only its outcome: the new weights, and some figures."""
