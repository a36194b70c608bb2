"""Several steps' reports as one."""

from collections import Counter
from collections.abc import Callable, Mapping

from replay.errors import InputError, ReplayError
from replay.report import Check, Report, Status, Verdict
from replay.wording import count, join_truncated, redact

_STATUSES: dict[Verdict, Status] = {Verdict.MISMATCH: "fail", Verdict.INCONCLUSIVE: "skipped"}


def combined(subject: str, audits: Mapping[str, Callable[[], Report]]) -> Report:
    """Run each step's audit. One that has no report raises its error at the end, unless another is a mismatch."""
    reports: dict[str, Report] = {}
    errors: dict[str, ReplayError] = {}
    for name, audit in audits.items():
        try:
            reports[name] = audit()
        except ReplayError as error:
            errors[name] = error
    verdicts = Counter(report.verdict.value for report in reports.values())
    tally = ", ".join(f"{times:,} {verdict}" for verdict, times in verdicts.items())
    if errors and not verdicts[Verdict.MISMATCH]:
        first = next(iter(errors.values()))
        raise InputError(f"{first} (of the other steps: {tally})") if reports else first
    checks = [
        _check(name, reports[name])
        if name in reports
        else Check(f"step.{name}", "skipped", redact(str(errors[name])), True)
        for name in audits
    ]
    leading = next((each for each in reports.values() if each.verdict is Verdict.MISMATCH), None)
    summary = [f"{tally}."]
    if leading:
        summary += [f"{leading.subject.capitalize()}: {line}" for line in leading.summary]
    scopes = Counter(report.scope for report in reports.values())
    return Report(
        subject=subject,
        scope=f"{count(len(reports), 'step')}: {max(scopes, key=len) if len(scopes) > 1 else next(iter(scopes))}",
        checks=tuple(checks),
        summary=tuple(summary),
        not_checked=_not_checked(reports),
        sections={"steps": [report.to_dict() for report in reports.values()], "counts": dict(verdicts)},
    )


def _check(name: str, report: Report) -> Check:
    """A step's result in one line: its first failure, else its first doubt."""
    faults = [each for each in report.checks if each.status == "fail"]
    faults = faults or [each for each in report.checks if each.undecided]
    notes = faults or [each for each in report.checks if each.status == "warn"]
    detail = f"{notes[0].id}: {notes[0].detail}" if notes else report.verdict.value
    status = _STATUSES.get(report.verdict, "pass")
    return Check(f"step.{name}", status, detail, undecided=report.verdict is Verdict.INCONCLUSIVE)


def _not_checked(reports: Mapping[str, Report]) -> tuple[str, ...]:
    steps_of: dict[str, list[str]] = {}
    for name, report in reports.items():
        for line in report.not_checked:
            steps_of.setdefault(line, []).append(name)
    return tuple(
        line if len(names) == len(reports) else f"in step {join_truncated(names)}, {line}"
        for line, names in steps_of.items()
    )
