"""A report that can be read in ten seconds: the verdict, then what is wrong, then the rest.

Published text is only ever passed as `Text`, so it cannot be taken for markup.
"""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from replay.rendering import sql_terminal
from replay.rendering.defeats import defeat_grids
from replay.rendering.grid import Grid
from replay.rendering.outside_text import plain
from replay.rendering.views import badge, grids, headline, label, ranked, tone
from replay.report import Report
from replay.trust import Check
from replay.wording import count

COLOURS = {"exact": "green", "consistent": "green", "mismatch": "red", "inconclusive": "yellow", "described": "cyan"}
_MARKS = {"fail": "bold red", "undecided": "bold yellow", "warn": "yellow", "skipped": "dim", "pass": "green"}
_CELLS = COLOURS | _MARKS | {"green": "green", "red": "red"}
SHOWN_ROWS = 40


def _check_table(checks: Iterable[Check]) -> Table:
    table = Table.grid(padding=(0, 2))
    for column in range(3):
        table.add_column(no_wrap=column < 2, overflow="fold")
    merged: dict[tuple[str, str], list[str]] = {}
    for check in ranked(checks):
        merged.setdefault((label(check), check.detail), []).append(check.id)
    for (mark, detail), ids in merged.items():
        name = ids[0] + (f" +{len(ids) - 1}" if len(ids) > 1 else "")
        table.add_row(Text(mark, _MARKS[mark]), plain(name, "bold"), plain(detail))
    return table


def _bullets(lines: Sequence[str], style: str = "") -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(overflow="fold")
    for line in lines:
        table.add_row(Text("-", style), plain(line, style))
    return table


def show_grid(console: Console, grid: Grid, everything: bool = True) -> None:
    table = Table(box=None, title=plain(grid.title, "bold"), title_justify="left", pad_edge=False, header_style="dim")
    for column in grid.columns:
        table.add_column(plain(column), overflow="fold")
    shown = grid.rows if everything else grid.rows[-SHOWN_ROWS:] if grid.latest_last else grid.rows[:SHOWN_ROWS]
    for row in shown:
        table.add_row(*(plain(cell, _CELLS.get(cell, "")) for cell in row))
    console.print(Padding(table, (1, 0, 0, 0), expand=False))
    if len(shown) < len(grid.rows):
        console.print(Text(f"and {len(grid.rows) - len(shown):,} more (--verbose)", "dim"))


def show(console: Console, report: Report, *, verbose: bool = False) -> None:
    word, meaning = badge(report)
    mark = Text(f" {word.upper()} ", f"bold reverse {COLOURS[tone(report)]}")
    console.print(Text.assemble(mark, " ", plain(headline(report), "bold")))
    console.print(plain(f"{meaning} Scope: {report.scope}."))
    notable = [each for each in report.checks if verbose or each.undecided or each.status in ("fail", "warn")]
    for block in (_check_table(notable), _bullets(report.summary)):
        if block.row_count:
            console.print(Padding(block, (1, 0, 0, 0), expand=False))
    for grid in (*defeat_grids(report, verbose=verbose), *grids(report)):
        show_grid(console, grid, verbose)
    if sql := report.sections.get("sql"):
        sql_terminal.show(console, sql, verbose=verbose)
    passed = sum(each.status == "pass" for each in report.checks)
    console.print(
        Text(
            f"\n{passed} of {count(len(report.checks), 'check')} passed"
            + ("." if verbose else " (--verbose lists them).")
        )
    )
    if report.not_checked:
        console.print(Text("Not checked:", "dim"))
        console.print(_bullets(report.not_checked, "dim"))
