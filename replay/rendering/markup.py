"""Text as HTML that wraps only where a reader expects it to. Both functions escape all that they are given."""

import re

from markupsafe import Markup, escape

from replay.wording import printable

LONGEST_WORD = 30
"""About what a line holds on a phone. Anything longer is taken for a path, a tensor's name or a hash."""
_CODE = re.compile(r"`([^`]+)`")
_AFTER_SEPARATOR = re.compile(r"(?<=[/=&])(?=\w)|(?<=\.)(?=[^\W\d])|(?<=\D\.)(?=\d)")
"""A decimal point is no separator."""
_BROWSER_BREAK = re.compile(r"[-?].")


def unbroken(text: object) -> Markup:
    """Flags, dates and numbers stay whole. A long word may break after its separators, and a hash anywhere."""
    return Markup(" ").join(map(_word, printable(str(text)).split(" ")))


def prose(text: object) -> Markup:
    """As `unbroken`, with what lies between backticks as code."""
    parts = map(unbroken, _CODE.split(str(text)))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _word(word: str) -> Markup:
    pieces = _AFTER_SEPARATOR.split(word) if len(word) > LONGEST_WORD else [word]
    return Markup("<wbr>").join(map(_piece, pieces))


def _piece(piece: str) -> Markup:
    if len(piece) > LONGEST_WORD:
        return Markup('<span class="long">{}</span>').format(piece)
    if _BROWSER_BREAK.search(piece):
        return Markup('<span class="whole">{}</span>').format(piece)
    return escape(piece)
