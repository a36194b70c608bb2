"""Text as HTML that wraps only where a reader expects it to. Both filters escape all that they are given."""

import re

from markupsafe import Markup, escape

from replay.wording import printable

LONGEST_WORD = 30
"""About what a line holds on a phone. Anything longer is taken for a path, a tensor's name or a hash."""
_CODE = re.compile(r"(?<!`)`([^`]+)`(?!`)")
"""A run of backticks is a Markdown fence that a message speaks of, and stays as it is."""
_WORD = re.compile(r"\(?[zp] = \S+|\S+")
"""A statistic and its value count as one."""
_AFTER_SLASH = re.compile(r"(?<=./)(?=\w)")
_AFTER_DOT = re.compile(r"(?<=\.)(?=[^\W\d])|(?<=\D\.)(?=\d)")
"""A decimal point is no separator."""
_BROWSER_BREAK = re.compile(r"[-? ].")


def unbroken(text: object) -> Markup:
    """Flags, dates and numbers stay whole. A long word may break after its separators, and a hash anywhere."""
    return Markup(_WORD.sub(lambda match: _word(match[0]), printable(str(text))))


def prose(text: object) -> Markup:
    """As `unbroken`, with what lies between backticks as code."""
    parts = _CODE.split(str(text))
    return Markup().join(_code(part) if index % 2 else unbroken(part) for index, part in enumerate(parts))


def _code(text: str) -> Markup:
    opening = Markup('<code class="whole">') if len(text) <= LONGEST_WORD else Markup("<code>")
    return opening + unbroken(text) + Markup("</code>")


def _word(word: str) -> Markup:
    pieces = [word]
    for separator in (_AFTER_SLASH, _AFTER_DOT):
        pieces = [part for each in pieces for part in (separator.split(each) if len(each) > LONGEST_WORD else [each])]
    return Markup("<wbr>").join(map(_piece, pieces))


def _piece(piece: str) -> Markup:
    if len(piece) > LONGEST_WORD:
        return Markup('<span class="long">{}</span>').format(piece)
    if _BROWSER_BREAK.search(piece):
        return Markup('<span class="whole">{}</span>').format(piece)
    return escape(piece)
