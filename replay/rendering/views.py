"""The parts of a report that the terminal and the HTML page both show."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from replay.audit.reporting import cause_of, name_checks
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
_BY_SECTION = {
    "against": COMPARISONS,
    "diff": {
        "exact": ("exact", "The two checkpoints are the same, bit for bit."),
        "consistent": ("same", "The two checkpoints hold the same values."),
        "mismatch": ("different", "The two checkpoints do not hold the same values."),
    },
    "fixtures": {
        "consistent": ("same", "Each replay gave the results that its fixture pins."),
        "mismatch": ("different", "A replay did not give the results that its fixture pins."),
    },
    "store": {"mismatch": ("damaged", "A stored file no longer has its hash.")},
}
"""Badges, by verdict, of the reports that have this section. They judge no publisher."""
EXAMPLES_SHOWN = 10
"""Of a table whose rows are instances of one finding."""


@dataclass(frozen=True)
class Cause:
    """The checks that came out alike for one reason."""

    label: str
    name: str
    detail: str


def label(check: Check) -> str:
    return "undecided" if check.undecided and check.status != "fail" else check.status


def ranked(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: ("fail", "undecided", "warn", "skipped", "pass").index(label(check)))


def is_finding(check: Check) -> bool:
    """Whether it stands in the way of a pass."""
    return label(check) in ("fail", "undecided")


def causes(checks: Iterable[Check], *, every_id: bool = False) -> list[Cause]:
    """Gravest first. Undecided steps of a range are also alike if their reasons differ only in numbers."""
    alike: dict[tuple[str, str], list[Check]] = {}
    for check in ranked(checks):
        is_loose = not every_id and label(check) == "undecided" and check.id.rpartition(".")[2].isdigit()
        alike.setdefault((label(check), cause_of(check.detail) if is_loose else check.detail), []).append(check)
    found = []
    for first, *others in alike.values():
        ids = [each.id for each in (first, *others)]
        if any(each.detail != first.detail for each in others):
            found.append(Cause(label(first), first.id, f"{first.detail}; likewise {name_checks(ids[1:])}"))
        else:
            found.append(Cause(label(first), ", ".join(ids) if every_id else name_checks(ids), first.detail))
    return found


def unchecked(report: Report) -> list[str]:
    """What was not checked, but for what the findings already say."""
    said = {each.detail for each in report.checks if is_finding(each)}
    return [line for line in report.not_checked if line.partition(": ")[2] not in said]


def _is_all_withheld(report: Report) -> bool:
    """Of a range. It has no ground for a pass, and nothing in it is in doubt."""
    return list(report.sections.get("counts", ())) == ["withheld"] and not any(map(is_finding, report.checks))


def _is_of_sampling(report: Report) -> bool:
    """A step's audit may have the same section, and has a depth."""
    return "sampling" in report.sections and "depth" not in report.sections


def tone(report: Report) -> str:
    """Which colour the badge takes. A description is neither good news nor bad."""
    if report.sections.get("up_to_date") or _is_all_withheld(report):
        return "described"
    return "described" if _is_of_sampling(report) and not report.exit_code else report.verdict.value


def badge(report: Report) -> tuple[str, str]:
    """The word at the top, and what it means. A report that audits nothing must not look like a verdict."""
    if report.sections.get("up_to_date"):
        return "up to date", "There is no new result, so this run vouches for nothing."
    if _is_all_withheld(report):
        return "withheld", "Nothing failed, but the protocol withholds what the main check needs."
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
    for name, badges in _BY_SECTION.items():
        if report.sections.get(name) and report.verdict.value in badges:
            return badges[report.verdict.value]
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


def _range_rows(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A step that did not pass has its reason among the report's checks, so its row only names the check."""
    return [
        entry
        | {"note": entry.get("check") or "" if entry.get("exit_code") else entry.get("note")}
        | {"warnings": len(entry.get("warnings", ())) or None}
        for entry in entries
    ]


def _in_brief(tables: Iterable[Grid]) -> Iterator[Grid]:
    return (replace(grid, limit=EXAMPLES_SHOWN) for grid in tables)


def _entries_grid(entries: Sequence[dict[str, Any]]) -> Iterator[Grid]:
    """Our status for an entry must not be taken for the publisher's."""
    if any(each["status"] not in (None, each["published_status"]) for each in entries):
        rows = [each | {"we_find": each["status"], "published": each["published_status"]} for each in entries]
        return grid_of("Entries", rows, "uid published we_find delta se z anchor_z cap_rate tasks")
    return grid_of("Entries", entries, "uid status delta se z anchor_z cap_rate tasks")


def grids(report: Report) -> Iterator[Grid]:
    sections = report.sections
    diff = sections.get("diff") or {}
    yield from preview_grids(sections.get("preview"))
    yield from grid_of(
        "Turns", _range_rows(sections.get("turns", ())), "epoch verdict decision uid z warnings note", True
    )
    yield from grid_of(
        "Rounds", _range_rows(sections.get("rounds", ())), "round verdict decision winner_uid z warnings note", True
    )
    yield from _entries_grid((sections.get("gate") or {}).get("entries", ()))
    yield from grid_of(
        "Timeline", sections.get("round_timeline", ()), "round outcome uid z retest paid in_head new_head", True
    )
    yield from _stage_grid(sections)
    yield from _in_brief(sampling_grids(sections.get("sampling")))
    yield from grid_of("Timeline", sections.get("timeline", ()), "epoch uid decision z cap head candidate note", True)
    yield from _in_brief(_diff_grid(diff.get("tensors", ())))
