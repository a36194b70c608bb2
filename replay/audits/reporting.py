"""What every report on a site ends with: notes on the source, the checks that the user requires, and provenance."""

import platform
from collections.abc import Iterable
from dataclasses import replace

from replay.audits.findings import Findings, check
from replay.protocols.affine.publisher import Publisher
from replay.report import Check, Report
from replay.version import __version__


def environment() -> dict[str, str]:
    return {"grpo-replay": __version__, "python": platform.python_version(), "system": platform.platform()}


def finished(report: Report, require: Iterable[str] = ()) -> Report:
    checks = list(report.checks)
    for wanted in require:
        if not any(each.id == wanted for each in checks):
            checks.append(Check(wanted, "skipped", "required, but this audit has no such check"))
        checks = [replace(c, undecided=True) if c.id == wanted and c.status == "skipped" else c for c in checks]
    unchecked: dict[str, list[str]] = {}
    for each in checks:
        if each.status == "skipped":
            unchecked.setdefault(each.detail, []).append(each.id)
    return replace(
        report,
        checks=tuple(checks),
        not_checked=(*(f"{', '.join(ids)}: {why}" for why, ids in unchecked.items()), *report.not_checked),
        sections=report.sections | {"environment": environment() | report.sections.get("environment", {})},
    )


@check("source.files")
def _source_files(found: Findings, publisher: Publisher) -> str:
    found.warnings += filter(None, (publisher.moved_on, *publisher.site.edits.values(), *publisher.unreadable.values()))
    return ""


def with_source(report: Report, publisher: Publisher) -> Report:
    notes = [note for note in [_source_files(publisher)] if note.status != "pass"]
    site = publisher.site
    source = {"url": site.origin, "authority": publisher.authority, "authority_pinned": publisher.is_pinned}
    inputs = site.inputs | report.sections.get("inputs", {})
    unpinned = "who the publisher is: the authority key is unpinned, taken from the site itself (use --authority)"
    return replace(
        report,
        checks=(*report.checks, *notes),
        not_checked=(*report.not_checked, *([unpinned] if publisher.authority and not publisher.is_pinned else [])),
        sections=report.sections | {"source": source, "inputs": dict(sorted(inputs.items()))},
    )
