"""Paragraphs and tables for the terminal, in which a path, a tensor's name or a number stays whole if it can.

Rich shares a table's width among its columns without regard to their words, and then cuts the words.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

GAP = 2
INDENT = 2
NARROWEST_PROSE = 24
"""A column of sentences that would be narrower than this gets lines of its own."""

_SPACE = re.compile(r" (?!\d+\])")
"""Not the one in an index such as [4, 166]."""
_JOINT = re.compile(r"(?<=[/\\])|(?<=[._-])(?=[A-Za-z])")
"""Where a word that is longer than a line is cut. No number has one."""

Row = Sequence[Text]


def _pieces(text: str, width: int) -> Iterator[str]:
    """The text in parts that are kept whole. One that ends a word has the space after it."""
    for word in _SPACE.split(text):
        if cell_len(word) <= width:
            yield f"{word} "
            continue
        *most, last = [piece for part in _JOINT.split(word) if part for piece in chop_cells(part, width)]
        yield from most
        yield f"{last} "


def wrap(text: Text, width: int) -> list[Text]:
    """The lines of a paragraph, with their styles."""
    width = max(width, GAP)
    if text.cell_len <= width:
        return [text]
    starts = []
    offset = used = 0
    for piece in _pieces(text.plain, width):
        if used and piece != " " and used + cell_len(piece.removesuffix(" ")) > width:
            starts.append(offset)
            used = 0
        offset += len(piece)
        used += cell_len(piece)
    lines = list(text.divide(starts))
    for line in lines:
        line.rstrip()
    return lines


def _print(console: Console, lines: Sequence[Text], indent: int) -> None:
    if lines:
        indented = (Text.assemble(" " * indent, line) for line in lines)
        console.print(Text("\n").join(indented), soft_wrap=True)


def show_paragraph(console: Console, text: Text, indent: int = 0) -> None:
    _print(console, wrap(text, console.width - indent), indent)


def _side_by_side(row: Row, widths: Sequence[int], gap: int) -> Iterator[Text]:
    cells = [wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
    for parts in zip_longest(*cells, fillvalue=Text()):
        line = Text()
        for part, width in zip(parts, widths, strict=True):
            line.append_text(part).append(" " * (width - part.cell_len + gap))
        line.rstrip()
        yield line


def show_hanging(console: Console, items: Sequence[tuple[Text, Text]], gap: int = GAP, indent: int = 0) -> None:
    """Paragraphs, each beside a short mark."""
    marks = max((mark.cell_len for mark, _ in items), default=0)
    widths = [marks, console.width - indent - marks - gap]
    _print(console, [line for item in items for line in _side_by_side(item, widths, gap)], indent)


def _longest_word(cell: Text) -> int:
    return max(map(cell_len, _SPACE.split(cell.plain)))


def _least_width(heading: Text, cells: Row) -> int:
    widest = max((cell.cell_len for cell in cells), default=0)
    return max(min(widest, NARROWEST_PROSE), *map(_longest_word, (heading, *cells)))


def _shared_out(least: Sequence[int], wanted: Sequence[int], room: int) -> list[int]:
    """Each column's width. What is to spare goes first to those that need least of it."""
    widths = list(least)
    short = sorted(range(len(least)), key=lambda column: wanted[column] - least[column])
    for place, column in enumerate(short):
        share = max(0, room - sum(widths)) // (len(short) - place)
        widths[column] = min(wanted[column], least[column] + share)
    return widths


def show_table(console: Console, headings: Row, rows: Sequence[Row], indent: int = 0) -> None:
    """While the columns do not fit, the widest is taken out of them and given lines of its own in each row."""
    width = console.width - indent
    least = [_least_width(heading, [row[column] for row in rows]) for column, heading in enumerate(headings)]
    kept = list(range(len(headings)))

    def room() -> int:
        return width - GAP * (len(kept) - 1) - (0 if 0 in kept else INDENT)

    while len(kept) > 1 and sum(least[column] for column in kept) > room():
        kept.remove(max(reversed(kept), key=least.__getitem__))
    if len(headings) > 2 and 0 in kept and 1 not in kept:
        # It names the row, and would be read against the wrong figures if it stood below them.
        first, *rest_of_rows = [[Text(" " * GAP).join(row[:2]), *row[2:]] for row in (headings, *rows)]
        show_table(console, first, rest_of_rows, indent)
        return
    wanted = [max(row[column].cell_len for row in (headings, *rows)) for column in kept]
    widths = _shared_out([min(least[column], room()) for column in kept], wanted, room())
    below = [column for column in range(1, len(headings)) if column not in kept]
    lines = []
    for row in (headings, *rows):
        rest = [line for column in below if row[column] for line in wrap(row[column], width - INDENT)]
        beside = list(_side_by_side([row[column] for column in kept], widths, GAP))
        if 0 in kept:
            lines += beside
        else:
            lines += wrap(row[0], width)
            rest = beside + rest
        lines += [Text.assemble(" " * INDENT, line) for line in rest]
    _print(console, lines, indent)
