"""How a page lays out a table of plain text, so that no figure breaks and a phone hides no column."""

from collections.abc import Sequence
from dataclasses import dataclass

from replay.rendering.markup import LONGEST_WORD

PHONE_CHARACTERS = 44
"""What a table's row holds at 390 px, with one character between columns."""
TONES = {
    "pass": ("pass", "exact", "consistent", "green"),
    "fail": ("fail", "mismatch", "red"),
    "warn": ("warn", "undecided", "inconclusive"),
}


@dataclass(frozen=True)
class Layout:
    styles: list[str]
    """Each column's class: `prose` wraps, and `figure` does not."""
    is_wide: bool
    """Too wide for a phone, where each row then becomes a record that names its own cells."""


def layout(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Layout:
    """A heading may wrap, so only its longest word counts."""
    widths = [max(map(len, heading.split()), default=0) for heading in columns]
    for row in rows:
        widths = [max(width, len(cell)) for width, cell in zip(widths, row, strict=True)]
    styles = ["prose" if width > LONGEST_WORD else "figure" for width in widths]
    return Layout(styles, is_wide=sum(widths) + len(widths) > PHONE_CHARACTERS)


def cell_tone(text: str) -> str:
    """The class that colours a verdict, or nothing."""
    return next((tone for tone, words in TONES.items() if text in words), "")
