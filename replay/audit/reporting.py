"""What every report ends with: the checks that the user requires, what was not checked, and the software."""

import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from replay.report import Report
from replay.trust import Check
from replay.version import __version__
from replay.wording import join_truncated

IDS_SHOWN = 3
SPANS_SHOWN = 10
_PARTICULARS = re.compile(r"\b[0-9a-f]{12,}\b|\d+(?:[.,]\d+)*")


def name_checks(ids: Sequence[str]) -> str:
    """The checks that share one cause. The report's `checks` has every id."""
    return join_truncated(ids, IDS_SHOWN if len(ids) <= IDS_SHOWN else 1)


def spans(numbers: Iterable[int]) -> str:
    """Such as `214, 215, 281-599`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [part for run in runs for part in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run))]
    return join_truncated(parts, SPANS_SHOWN)


def cause_of(text: str) -> str:
    """A message without its numbers and hashes, by which those of different steps can be told to be alike."""
    return _PARTICULARS.sub("#", text)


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
        not_checked=(*(f"{name_checks(ids)}: {why}" for why, ids in unchecked.items()), *report.not_checked),
        sections=report.sections | {"environment": environment() | report.sections.get("environment", {})},
    )
