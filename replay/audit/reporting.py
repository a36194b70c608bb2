"""What every report ends with: the checks that the user requires, what was not checked, and the software."""

import platform
from collections.abc import Iterable
from dataclasses import replace

from replay.report import Report
from replay.trust import Check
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
