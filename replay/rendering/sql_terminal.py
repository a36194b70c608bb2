"""A report's `sql` section in the terminal. Outside text is only ever passed as `Text`, made printable."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from replay.rendering import sql as view
from replay.rendering.outside_text import plain
from replay.rendering.sql import Case, Listing, Section
from replay.wording import printable

SHOWN_ROWS = 10
"""Of a table that can run to hundreds, so that the headline stays in sight."""
INDENT = 2


def show(console: Console, sql: Section, *, verbose: bool) -> None:
    """The tables, and then the questions that were asked for or, without any, those that failed."""
    limit = None if verbose else SHOWN_ROWS
    _show_listing(console, view.ranking(sql))
    _show_listing(console, view.pairs(sql), limit)
    for listing in view.breakdowns(sql):
        _show_listing(console, listing, limit)
    if verbose or not sql["shown"]:
        _show_listing(console, view.questions(sql, only_failed=not verbose), limit)
    for entry in sql["shown"]:
        _show_case(console, view.case_of(entry))


def _table(listing: Listing, limit: int | None = None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in listing.columns:
        table.add_column(plain(column), overflow="fold", no_wrap=column not in listing.prose)
    for row in listing.rows[:limit]:
        table.add_row(*map(plain, row))
    return table


def _show_listing(console: Console, listing: Listing | None, limit: int | None = None) -> None:
    if listing is None or not listing.rows:
        return
    console.print()
    console.print(plain(listing.title, "bold"))
    console.print(_table(listing, limit))
    if limit is not None and len(listing.rows) > limit:
        console.print(Text(f"and {len(listing.rows) - limit:,} more (--verbose)", "dim"))
    if listing.note:
        console.print(plain(listing.note, "dim"))


def _show_case(console: Console, case: Case) -> None:
    console.print()
    console.print(plain(f"Question {case.label} ({case.origin})", "bold"))
    if case.question:
        console.print(plain(case.question))
    if case.evidence:
        console.print(plain(f"Evidence: {case.evidence}", "dim"))
    console.print(Text("\nGold", "bold"))
    _show_query(console, case.gold_lines)
    for answer in case.answers:
        reason = plain(answer.reason, "green" if answer.reason == "correct" else "red")
        remarks = plain(f" ({answer.remarks})" if answer.remarks else "")
        console.print(Text.assemble("\n", plain(f"Prediction of {answer.system}: ", "bold"), reason, remarks))
        _show_query(console, answer.lines)
        for listing in answer.differences:
            console.print()
            for part in (plain(f"{listing.title}. {listing.note}".rstrip()), _table(listing)):
                console.print(Padding(part, (0, 0, 0, INDENT), expand=False))


def _show_query(console: Console, lines: list[str]) -> None:
    """The terminal wraps it, and we do not, so that it can be copied and run."""
    for line in lines:
        console.print(Text(" " * INDENT + printable(line)), soft_wrap=True)
