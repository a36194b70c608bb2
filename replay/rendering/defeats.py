"""The explanation of a defeat, and a turn's groups and rollouts, for the terminal and the page."""

from collections.abc import Iterator
from typing import Any

from replay.explain.defeat import SECTION
from replay.explain.figures import points
from replay.explain.noise import Kind, Reading
from replay.rendering.grid import Grid, grid_of
from replay.report import Report
from replay.wording import join_truncated

CHART_WIDTH = 120
_LEAST_REACH = 1e-3

Explanation = dict[str, Any]


def defeat_grids(report: Report, *, verbose: bool) -> Iterator[Grid]:
    """For the terminal: each defeat in words and as one table, and with `verbose` what lies behind them."""
    for explanation in report.sections.get(SECTION, ()):
        yield Grid(f"Why {explanation['subject']}", ["on", "what the files show"], list(explanation["notes"].items()))
        yield from _change_grid(explanation)
    if verbose:
        yield from _detail_grids(report)


def defeats_view(report: Report) -> dict[str, Any]:
    """For defeats.html."""
    explanations = [
        explanation | {"grid": next(_change_grid(explanation), None), "marks": _marks(explanation["changes"])}
        for explanation in report.sections.get(SECTION, ())
    ]
    return {"explanations": explanations, "details": list(_detail_grids(report)), "width": CHART_WIDTH}


def _change_grid(explanation: Explanation) -> Iterator[Grid]:
    if rows := [_change_row(change) for change in explanation["changes"]]:
        title = f"Changes in points, {explanation['basis']}"
        if any(change["head_count"] for change in explanation["changes"]):
            title += " (rates as the gate weighs them, counts plain)"
        yield Grid(title, ["share", "head", "candidate", "change", "noise", "vs noise"], rows)


def _change_row(change: dict[str, Any]) -> list[str]:
    if change["kind"] == Kind.RIVAL:
        sides = [f"vs {change['measure']}", "-", "-"]
    else:
        sides = [change["measure"], *(_rate(change[side], change[f"{side}_count"]) for side in ("head", "candidate"))]
    if change["reading"] == Reading.UNTESTED:
        return [*sides, points(change["change"]), "-", "untested"]
    moved, noise = points(change["change"]), f"{100 * change['noise']:.1f}"
    if change["noise"] and moved[1:] == noise:  # One more decimal shows which is the larger.
        moved, noise = f"{100 * change['change']:+.2f}", f"{100 * change['noise']:.2f}"
    return [*sides, moved, noise, "beyond" if change["reading"] == Reading.BEYOND else "within"]


def _rate(rate: float | None, counted: list[int] | None) -> str:
    if rate is None:
        return "-"
    return f"{rate:.1%}" + (f" ({counted[0]:,}/{counted[1]:,})" if counted else "")


def _marks(changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each change as a dot, on a band that is as wide as its noise. All share one scale."""
    noises = [0.0 if each["reading"] == Reading.UNTESTED else each["noise"] for each in changes]
    reach = max([_LEAST_REACH, *noises, *(abs(each["change"]) for each in changes)])
    scale = 0.46 * CHART_WIDTH / reach
    return [
        {
            "x": round(CHART_WIDTH / 2 + scale * change["change"], 1),
            "band": round(scale * noise, 1),
            "is_beyond": change["reading"] == Reading.BEYOND,
        }
        for change, noise in zip(changes, noises, strict=True)
    ]


def _detail_grids(report: Report) -> Iterator[Grid]:
    for explanation in report.sections.get(SECTION, ()):
        if greens := explanation.get("greens"):
            yield from _greens_grid(greens)
    batch = report.sections.get("batch") or {}
    caution = " (not to be relied on: see the mismatch)" if report.verdict == "mismatch" else ""
    yield from _grid_of_known("Groups" + caution, batch.get("groups", []))
    yield from _grid_of_known("Rollouts" + caution, batch.get("rollouts", []))


def _greens_grid(greens: dict[str, Any]) -> Iterator[Grid]:
    rows = []
    for feature in greens["features"]:
        form = ".1%" if feature["is_share"] else ",.0f"
        figures = (format(feature[key], form) for key in ("value", "lowest", "median", "highest"))
        rows.append([feature["feature"], *figures])
    if rows:
        title = f"Beside the GREEN batches of {join_truncated(greens['epochs'], 8)}"
        yield Grid(title, ["figure", "this batch", "lowest", "median", "highest"], rows)


def _grid_of_known(title: str, rows: list[dict[str, Any]]) -> Iterator[Grid]:
    """Without the columns that are empty throughout."""
    if keys := [key for key in (rows[0] if rows else ()) if any(row[key] is not None for row in rows)]:
        yield from grid_of(title, rows, " ".join(keys))
