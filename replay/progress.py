"""How long work reports its progress without knowing who is watching."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Says nothing. The terminal subclasses it. Methods may be called from any thread."""

    def start(self, label: str, total: float) -> None:
        """Begin a piece of work, replacing the one before."""

    def advance(self, amount: float) -> None:
        """Count finished work towards the total."""

    def note(self, text: str) -> None:
        """Tell the user something now, rather than in the report."""


class Portions(Progress):
    """Many pieces of work shown as one, so that the time left is that of them all."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown
        self._lock = threading.Lock()
        self._left = 0.0
        self._rate = 0.0
        self._said: set[str] = set()

    def begin(self, label: str, total: float) -> None:
        """`total` is the sum of the portions to come."""
        self._shown.start(label, total)

    @contextmanager
    def portion(self, amount: float) -> Iterator[None]:
        """The work that starts inside counts for this much of the whole."""
        self._left = amount
        yield
        self._shown.advance(self._left)

    def start(self, label: str, total: float) -> None:
        self._rate = self._left / max(total, 1.0)

    def advance(self, amount: float) -> None:
        with self._lock:
            share = min(self._left, amount * self._rate)
            self._left -= share
        self._shown.advance(share)

    def note(self, text: str) -> None:
        """Each piece may have the same thing to say, and it is said once."""
        topic = "".join(char for char in text if char.isalpha())
        if topic not in self._said:
            self._said.add(topic)
            self._shown.note(text)
