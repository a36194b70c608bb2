"""The parts of a report that the terminal and the HTML page both show."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from replay.rendering.grid import Grid, grid_of
from replay.rendering.preview import preview_badge, preview_grids
from replay.rendering.sampling import finding_in_brief, sampling_grids
from replay.report import Report
from replay.trust import Check

MEANINGS = {
    "exact": "Nothing failed, and the weights are the same, bit for bit.",
    "consistent": "Every check that could apply ran, and none failed.",
    "mismatch": "What was published or recorded contradicts itself or our recomputation.",
    "inconclusive": "Nothing failed, but the main check could not run or could not decide.",
}
COMPARISONS = {
    "consistent": ("same", "The new run gave the old one's results."),
    "mismatch": ("different", "The new run did not give the old one's results."),
}


def label(check: Check) -> str:
    return "undecided" if check.undecided and check.status != "fail" else check.status


def ranked(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: ("fail", "undecided", "warn", "skipped", "pass").index(label(check)))


def _is_of_sampling(report: Report) -> bool:
    """A step's audit may have the same section, and has a depth."""
    return "sampling" in report.sections and "depth" not in report.sections


def tone(report: Report) -> str:
    """Which colour the badge takes. A description is neither good news nor bad."""
    return "described" if _is_of_sampling(report) and not report.exit_code else report.verdict.value


def badge(report: Report) -> tuple[str, str]:
    """The word at the top, and what it means. A report that audits nothing must not look like a verdict."""
    if report.sections.get("preview"):
        return preview_badge(report)
    if report.verdict != "mismatch" and report.sections.keys() & {"doctor", "archive"}:
        if report.exit_code:
            return "attention", "Something is missing."
        has_warning = any(check.status == "warn" for check in report.checks)
        return "done", "Nothing failed, but read the warnings." if has_warning else "Nothing failed."
    if report.sections.get("head") and not report.exit_code:
        return "done", "Every file has its published hash."
    if _is_of_sampling(report) and not report.exit_code:
        return "described", "What follows describes the text, and accuses nobody."
    if report.sections.get("against") and report.verdict.value in COMPARISONS:
        return COMPARISONS[report.verdict.value]
    return report.verdict.value, MEANINGS[report.verdict.value]


def headline(report: Report) -> str:
    if report.sections.get("sql"):
        return report.subject
    if _is_of_sampling(report):
        return ": ".join(filter(None, (report.subject, finding_in_brief(report.sections["sampling"]))))
    gate = report.sections.get("gate") or {}
    decision = gate.get("published_decision") or gate.get("decision")
    return report.subject + (f" ({decision.upper()})" if decision else "")


def _stage_grid(sections: dict[str, Any]) -> Iterator[Grid]:
    """Each recorded step's result by stage."""
    steps = [each["step"] for each in sections.get("steps", [sections]) if each.get("step")]
    if steps:
        rows = [[str(step["number"]), *step["stages"].values()] for step in steps]
        yield Grid("Stages", ["step", *steps[0]["stages"]], rows)


def _diff_grid(rows: Sequence[dict[str, Any]]) -> Iterator[Grid]:
    """JSON has no NaN, so a gap that is not finite is null there, and is spelt out here."""
    shown = [row | {"largest_gap": "NaN or infinite"} if row.get("not_finite") else row for row in rows]
    yield from grid_of("Tensors that differ", shown, "name differing largest_gap moved agreement update_cosine")


def grids(report: Report) -> Iterator[Grid]:
    sections = report.sections
    diff = sections.get("diff") or {}
    yield from preview_grids(sections.get("preview"))
    yield from grid_of("Turns", sections.get("turns", ()), "epoch verdict decision note", True)
    yield from grid_of("Rounds", sections.get("rounds", ()), "round verdict decision winner_uid note", True)
    yield from grid_of(
        "Entries", (sections.get("gate") or {}).get("entries", ()), "uid status delta se z anchor_z cap_rate tasks"
    )
    yield from grid_of(
        "Timeline", sections.get("round_timeline", ()), "round outcome uid z retest paid in_head new_head", True
    )
    yield from _stage_grid(sections)
    yield from sampling_grids(sections.get("sampling"))
    yield from grid_of("Timeline", sections.get("timeline", ()), "epoch uid decision z cap head candidate note", True)
    yield from _diff_grid(diff.get("tensors", ()))
