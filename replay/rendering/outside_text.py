"""Text from outside, as the terminal shows it."""

from rich.text import Text

from replay.wording import printable


def plain(text: object, style: str = "") -> Text:
    """Printable, and never taken for markup."""
    return Text(printable(str(text)), style, overflow="fold")
