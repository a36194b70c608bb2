"""A preview's badge and tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from replay.rendering.grid import Grid, grid_of
from replay.report import Report
from replay.wording import join_truncated

RUNS_SHOWN = 6


def preview_badge(report: Report) -> tuple[str, str]:
    """A preview judges the user's file and not the publisher, so it must not look like a verdict on the site."""
    admitted = report.sections["preview"]["admitted"]
    if admitted is None:
        return "undecided", "No rule is surely broken, but one could not be tested or decided."
    if not admitted:
        return "refused", "The publisher would not train on this file."
    if report.exit_code:
        return "admitted", "It breaks no rule of admission, but part of the preview could not run."
    has_warning = any(check.status == "warn" for check in report.checks)
    return "admitted", "It breaks no rule of admission" + (", but read the warnings." if has_warning else ".")


def _runs(rows: Sequence[int]) -> str:
    """Such as `0-3, 7`."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and row == runs[-1][-1] + 1:
            runs[-1][1:] = [row]
        else:
            runs.append([row])
    return join_truncated(("-".join(map(str, run)) for run in runs), RUNS_SHOWN) or "-"


def preview_grids(preview: dict[str, Any] | None) -> Iterator[Grid]:
    """Every violation, and the rows that teach nothing or least."""
    if not preview:
        return
    for title, refuses in (("Broken rules", True), ("Rows in doubt", False)):
        faults = [
            {
                "rule": each["rule"].removeprefix("admission."),
                "rows": _runs(each["rows"]),
                "fault": f"{each['where'] or ''} {each['detail']}".lstrip(),
            }
            for each in preview["violations"]
            if each["refuses"] is refuses and (refuses or each["rows"])
        ]
        yield from grid_of(title, faults, "rule rows fault")
    silent = [row | {"why": row["silence"]} for row in preview["rows"] if row["silence"]]
    yield from grid_of("Rows with no signal", silent, "row where why")
    outside = [row for row in preview["rows"] if row.get("outside_tokens")]
    outside.sort(key=lambda row: row["counted_tokens"] / (row["counted_tokens"] + row["outside_tokens"]))
    yield from grid_of("Outside the support, worst first", outside, "row where outside_tokens counted_tokens")
