"""A report's `sql` section in the terminal. Outside text is only ever passed as `Text`, made printable."""

from rich.console import Console
from rich.text import Text

from replay.rendering import sql as view
from replay.rendering.columns import INDENT, show_paragraph, show_table
from replay.rendering.outside_text import plain
from replay.rendering.sql import Case, Listing, Section
from replay.wording import printable

SHOWN_ROWS = 10
"""Of a table that can run to hundreds, so that the headline stays in sight."""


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


def _show_table(console: Console, listing: Listing, limit: int | None = None, indent: int = 0) -> None:
    headings = [plain(column, "dim") for column in listing.columns]
    show_table(console, headings, [[plain(cell) for cell in row] for row in listing.rows[:limit]], indent)


def _show_listing(console: Console, listing: Listing | None, limit: int | None = None) -> None:
    if listing is None or not listing.rows:
        return
    console.print()
    show_paragraph(console, plain(listing.title, "bold"))
    _show_table(console, listing, limit)
    if limit is not None and len(listing.rows) > limit:
        console.print(Text(f"and {len(listing.rows) - limit:,} more (--verbose)", "dim"))
    if listing.note:
        show_paragraph(console, plain(listing.note, "dim"))


def _show_case(console: Console, case: Case) -> None:
    console.print()
    show_paragraph(console, plain(f"Question {case.label} ({case.origin})", "bold"))
    if case.question:
        show_paragraph(console, plain(case.question))
    if case.evidence:
        show_paragraph(console, plain(f"Evidence: {case.evidence}", "dim"))
    console.print(Text("\nGold", "bold"))
    _show_query(console, case.gold_lines)
    for answer in case.answers:
        reason = plain(answer.reason, "green" if answer.reason == "correct" else "red")
        remarks = plain(f" ({answer.remarks})" if answer.remarks else "")
        console.print(Text.assemble("\n", plain(f"Prediction of {answer.system}: ", "bold"), reason, remarks))
        _show_query(console, answer.lines)
        for listing in answer.differences:
            console.print()
            show_paragraph(console, plain(f"{listing.title}. {listing.note}".rstrip()), INDENT)
            _show_table(console, listing, indent=INDENT)


def _show_query(console: Console, lines: list[str]) -> None:
    """The terminal wraps it, and we do not, so that it can be copied and run."""
    for line in lines:
        console.print(Text(" " * INDENT + printable(line)), soft_wrap=True)
