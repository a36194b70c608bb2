"""A report that can be read in ten seconds: the verdict, then what is wrong, then the rest.

Published text is only ever passed as `Text`, so it cannot be taken for markup.
"""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from replay.audit.reporting import spans
from replay.rendering import sql_terminal
from replay.rendering.columns import show_hanging, show_paragraph, show_table
from replay.rendering.defeats import defeat_grids
from replay.rendering.grid import Grid
from replay.rendering.outside_text import plain
from replay.rendering.views import badge, causes, grids, headline, is_finding, tone, unchecked
from replay.report import Report
from replay.trust import Check
from replay.wording import count

COLOURS = {"exact": "green", "consistent": "green", "mismatch": "red", "inconclusive": "yellow", "described": "cyan"}
_MARKS = {"fail": "bold red", "undecided": "bold yellow", "warn": "yellow", "skipped": "dim", "pass": "green"}
_CELLS = COLOURS | _MARKS | {"green": "green", "red": "red"}
_BROKEN_RULES = "Broken rules"
"""The title of a preview's table that says at length what its findings say."""


def _show_checks(console: Console, checks: Sequence[Check], *, verbose: bool) -> None:
    if checks:
        console.print()
    items = [
        (Text(cause.label, _MARKS[cause.label]), Text.assemble(plain(cause.name, "bold"), plain(f": {cause.detail}")))
        for cause in causes(checks, every_id=verbose)
    ]
    show_hanging(console, items)


def show_bullets(console: Console, lines: Sequence[str], style: str = "") -> None:
    show_hanging(console, [(Text("-", style), plain(line, style)) for line in lines], gap=1)


def show_unchecked(console: Console, lines: Sequence[str]) -> None:
    if lines:
        console.print(Text("Not checked:", "dim"))
        show_bullets(console, lines, "dim")


def show_grid(console: Console, grid: Grid, everything: bool = True) -> None:
    shown = grid.rows if everything else grid.rows[-grid.limit :] if grid.latest_last else grid.rows[: grid.limit]
    console.print()
    show_paragraph(console, plain(grid.title, "bold"))
    headings = [plain(column, "dim") for column in grid.columns]
    show_table(console, headings, [[plain(cell, _CELLS.get(cell, "")) for cell in row] for row in shown])
    if len(shown) < len(grid.rows):
        console.print(Text(f"and {len(grid.rows) - len(shown):,} more (--verbose)", "dim"))


def _with_rows(check: Check, report: Report) -> Check:
    """A preview's broken rule, with all the rows that break it."""
    violations = (report.sections.get("preview") or {}).get("violations", ())
    rows = {row for each in violations if each["rule"] == check.id and each["refuses"] for row in each["rows"]}
    return replace(check, detail=f"{check.detail} (row{'s' if len(rows) > 1 else ''} {spans(rows)})") if rows else check


def _show_opening(console: Console, report: Report, *, verbose: bool) -> None:
    """The verdict, what decided it, and what it covers."""
    word, meaning = badge(report)
    mark = Text(f" {word.upper()} ", f"bold reverse {COLOURS[tone(report)]}")
    show_paragraph(console, Text.assemble(mark, " ", plain(headline(report), "bold")))
    if findings := [_with_rows(each, report) for each in report.checks if is_finding(each)]:
        _show_checks(console, findings, verbose=verbose)
        console.print()
    show_paragraph(console, plain(f"{meaning} Scope: {report.scope}."))


def _show_ending(console: Console, report: Report, *, verbose: bool) -> None:
    passed = sum(each.status == "pass" for each in report.checks)
    tally = f"{passed} of {count(len(report.checks), 'check')} passed"
    for status, word in (("fail", "failed"), ("warn", "warned"), ("skipped", "skipped")):
        if number := sum(each.status == status for each in report.checks):
            tally += f", {number} {word}"
    console.print(Text(f"\n{tally}." if verbose else f"\n{tally} (--verbose lists them)."))
    show_unchecked(console, unchecked(report))


def show(console: Console, report: Report, *, verbose: bool = False) -> None:
    _show_opening(console, report, verbose=verbose)
    others = [each for each in report.checks if not is_finding(each) and (verbose or each.status == "warn")]
    _show_checks(console, others, verbose=verbose)
    if report.summary:
        console.print()
        show_bullets(console, report.summary)
    for grid in (*defeat_grids(report, verbose=verbose), *grids(report)):
        if verbose or grid.title != _BROKEN_RULES:
            show_grid(console, grid, verbose)
    if sql := report.sections.get("sql"):
        sql_terminal.show(console, sql, verbose=verbose)
    _show_ending(console, report, verbose=verbose)
