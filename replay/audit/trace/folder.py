"""Several steps' reports as one."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from replay.audit.trace.audit import NO_SIGNAL
from replay.errors import InputError, ReplayError
from replay.report import Report
from replay.trust import Basis, Check, Finding, Verdict, conclude, skipped
from replay.wording import count, join_truncated

WITHOUT_SIGNAL = "with no signal"


def combined(
    subject: str, audits: Mapping[str, Callable[[], Report]], words: Mapping[str, str] | None = None
) -> Report:
    """Run each step's audit. One that has no report raises its error at the end, unless another is a mismatch.

    `words` renames verdicts in the tally.
    """
    reports: dict[str, Report] = {}
    errors: dict[str, ReplayError] = {}
    for name, audit in audits.items():
        try:
            reports[name] = audit()
        except ReplayError as error:
            errors[name] = error
    results = Counter(_result(report) for report in reports.values())
    tally = ", ".join(f"{times:,} {(words or {}).get(result, result)}" for result, times in results.items())
    if errors and not results[Verdict.MISMATCH]:
        first = next(iter(errors.values()))
        raise InputError(f"{first} (of the other steps: {tally})") if reports else first
    checks = {name: _check(name, report) for name, report in reports.items()}
    for name, failure in errors.items():
        checks[name] = skipped(f"step.{name}", failure)
    return Report(
        subject=subject,
        scope=_scope(reports, undecided=results[Verdict.INCONCLUSIVE]),
        checks=tuple(checks[name] for name in audits),
        summary=(*_leading_summary(reports), f"Steps: {tally}.", *_grouped(reports, _warnings)),
        not_checked=_grouped(reports, _unchecked),
        sections={"steps": [report.to_dict() for report in reports.values()], "counts": dict(results)},
    )


def _scope(reports: Mapping[str, Report], undecided: int) -> str:
    steps = count(len(reports), "step") + (f", {undecided:,} of them undecided" if undecided else "")
    return f"{steps}: {max((report.scope for report in reports.values()), key=len)}"


def _result(report: Report) -> str:
    """A step with nothing to learn from is counted apart: it does not spoil a run, and cannot clear one."""
    has_no_other_doubt = [each for each in report.checks if each.undecided] == [NO_SIGNAL]
    return WITHOUT_SIGNAL if report.verdict is Verdict.INCONCLUSIVE and has_no_other_doubt else report.verdict.value


def _check(name: str, report: Report) -> Check:
    """A step's result in one line: its first failure, else its first doubt."""
    result = _result(report)
    check_id = f"step.{name}"
    if result == WITHOUT_SIGNAL:
        # It proves nothing, so a folder of such steps is no pass.
        return conclude(check_id, [Finding(Basis.ODDITY, NO_SIGNAL.detail)], proved="")
    findings = [Finding(Basis.RECORD, f"{each.id}: {each.detail}") for each in report.checks if each.status == "fail"]
    findings += [Finding(Basis.UNEXPLAINED, f"{each.id}: {each.detail}") for each in report.checks if each.undecided]
    if report.verdict is Verdict.INCONCLUSIVE:
        findings.append(Finding(Basis.UNEXPLAINED, "no check had anything to look at"))
    return conclude(check_id, findings[:1], result)


def _leading_summary(reports: Mapping[str, Report]) -> list[str]:
    """Of the first mismatch or, if there is none, of the last step."""
    name = next((name for name, each in reports.items() if each.verdict is Verdict.MISMATCH), list(reports)[-1])
    return [f"Step {name}: {line}" for line in reports[name].summary]


def _warnings(report: Report) -> list[str]:
    return [f"{each.id}: {each.detail}" for each in report.checks if each.status == "warn" and not each.undecided]


def _unchecked(report: Report) -> Sequence[str]:
    return report.not_checked


def _grouped(reports: Mapping[str, Report], lines_of: Callable[[Report], Sequence[str]]) -> tuple[str, ...]:
    """Each line once, with the steps that it is true of unless that is all."""
    steps_of: dict[str, list[str]] = {}
    for name, report in reports.items():
        for line in lines_of(report):
            steps_of.setdefault(line, []).append(name)
    return tuple(
        line if len(names) == len(reports) else f"in step {join_truncated(names)}, {line}"
        for line, names in steps_of.items()
    )
