"""The checks of a step whose trainer shows its own value at every stage. Each stage is judged from its own input."""
