"""How long work reports its progress without knowing who is watching."""


class Progress:
    """Says nothing. The terminal subclasses it. Methods may be called from any thread."""

    def start(self, label: str, total: float) -> None:
        """Begin a piece of work, replacing the one before."""

    def advance(self, amount: float) -> None:
        """Count finished work towards the total."""

    def note(self, text: str) -> None:
        """Tell the user something now, rather than in the report."""
