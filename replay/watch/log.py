"""The findings of a watch: when one is new, when it no longer holds, and what it does to the exit code."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from replay.errors import InputError
from replay.report import Report
from replay.trust import EXIT_NO_REPORT, Check, Verdict, worst_exit_code
from replay.watch.results import clean
from replay.watch.state import Finding, Kind, State
from replay.watch.survey import short_digest
from replay.wording import brief, join_truncated

ALL = "all"
_UNDECIDED = Verdict.INCONCLUSIVE.exit_code
_WHILE_OPEN = {Kind.MISMATCH: Verdict.MISMATCH.exit_code, Kind.UNREADABLE: EXIT_NO_REPORT, Kind.UNDECIDED: _UNDECIDED}
BLINDING = (Kind.OUTAGE, Kind.UNKNOWN_PROTOCOL, Kind.STOPPED)
"""Nothing is being audited, and no acknowledgement makes that a pass."""
_WHEN_NEW = {Kind.EDIT: _UNDECIDED, Kind.DELETION: _UNDECIDED}
_PLACE_IN_LIST = re.compile(r"\[\d+\]")
MOST_COMPLAINTS = 200
"""Of one check, as a finding remembers them."""


def exit_code_of(finding: Finding) -> int:
    """Only a mismatch gives 1."""
    if finding.resolved_at is not None:
        return _WHEN_NEW.get(finding.kind, 0) if finding.is_new else 0
    if finding.kind in BLINDING:
        return EXIT_NO_REPORT
    if not finding.is_open:
        return 0
    if finding.is_new and finding.kind in _WHEN_NEW:
        return _WHEN_NEW[finding.kind]
    return _WHILE_OPEN.get(finding.kind, 0)


def exit_code(findings: Iterable[Finding]) -> int:
    return worst_exit_code(map(exit_code_of, findings))


def acknowledge(state: State, names: Sequence[str]) -> list[Finding]:
    """Each name is a finding's number, or `all`. Returns those that were open."""
    by_name = {str(finding.number): finding for finding in state.findings}
    for name in names:
        if name != ALL and name not in by_name:
            numbers = join_truncated((each.number for each in state.findings if each.is_open), 10)
            remedy = f"give one of {numbers}, or all" if numbers else "none is open"
            raise InputError(f"--acknowledge: there is no finding {brief(name)!r}; {remedy}")
    chosen = [each for name, each in by_name.items() if each.is_open and (name in names or ALL in names)]
    for finding in chosen:
        finding.acknowledged_at = time.time()
    return chosen


def complaints_of(check: Check) -> Counter[str]:
    """A digest of each, without the places of rows, which move as a list grows."""
    texts = check.complaints[:MOST_COMPLAINTS] or (check.detail,)
    return Counter(short_digest(_PLACE_IN_LIST.sub("[]", text)) for text in texts)


def _covers(finding: Finding, check: Check) -> bool:
    """An open finding covers its check until that has more to say. An acknowledged one covers only what it said."""
    known, now = Counter(finding.causes.get(check.id, ())), complaints_of(check)
    return now.total() <= known.total() if finding.is_open else now <= known


def _said_in(findings: Iterable[Finding]) -> Counter[str]:
    """Two checks of one step may make the same complaint, which then counts once."""
    return sum((reduce(or_, map(Counter, each.causes.values()), Counter()) for each in findings), Counter())


@dataclass
class Log:
    state: State
    has_command: bool
    unwritten: list[tuple[Finding, Report | None]] = field(default_factory=list)
    """The findings that have no page yet, each with the report behind it."""
    resolved: list[Finding] = field(default_factory=list)

    def add(
        self,
        kind: Kind,
        title: str,
        details: Iterable[str],
        command: str,
        *,
        subjects: Iterable[str] = (),
        report: Report | None = None,
    ) -> Finding:
        finding = Finding(
            number=len(self.state.findings) + 1,
            kind=kind,
            found_at=time.time(),
            title=clean(title),
            details=list(dict.fromkeys(map(clean, details))),
            command=command,
            subjects=list(subjects),
            awaits_command=self.has_command,
        )
        self.state.findings.append(finding)
        self.unwritten.append((finding, report))
        return finding

    def standing(self, kind: Kind) -> list[Finding]:
        """Those of a kind that still hold, acknowledged or not."""
        return [each for each in self.state.findings if each.kind is kind and each.resolved_at is None]

    def resolve(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            finding.resolved_at = time.time()
            self.resolved.append(finding)

    def mismatches_of(self, subject: str) -> list[Finding]:
        return [each for each in self.standing(Kind.MISMATCH) if subject in each.subjects]

    def open_subjects(self) -> set[str]:
        """Of the open findings that another audit could end."""
        findings = (*self.standing(Kind.MISMATCH), *self.standing(Kind.UNDECIDED))
        return {subject for each in findings if each.is_open for subject in each.subjects}

    def close_mended(self, subject: str, report: Report, evidence: Collection[str]) -> None:
        """Close each mismatch whose checks now pass on all the evidence that they had.

        So taking a file down never closes one, and nor does leaving it out of a list.
        """
        failed = {check.id for check in report.checks if check.status == "fail"}
        cleared = {check.id for check in report.checks if check.is_ground_for_pass} - failed
        mended = (each for each in self.mismatches_of(subject) if each.causes.keys() <= cleared)
        self.resolve(each for each in mended if set(each.links) <= set(evidence))

    def new_failures(self, subject: str, report: Report, *, repeats_steps: bool) -> list[Check]:
        """The failed checks that no finding has told of."""
        known = self.mismatches_of(subject)
        failed = [check for check in report.checks if check.status == "fail"]
        new = [check for check in failed if not any(_covers(each, check) for each in known)]
        if repeats_steps:
            said = _said_in(each for each in self.standing(Kind.MISMATCH) if each not in known)
            return [check for check in new if not complaints_of(check) <= said]
        return new

    def uncovered(self, kind: Kind, subjects: Collection[str]) -> list[str]:
        """The subjects that no standing finding of a kind is about."""
        covered = {subject for each in self.standing(kind) for subject in each.subjects}
        return [subject for subject in subjects if subject not in covered]

    def resolve_apart_from(self, kind: Kind, subjects: Collection[str]) -> None:
        """Close each finding of a kind that is about none of these subjects any longer."""
        self.resolve(each for each in self.standing(kind) if not any(name in subjects for name in each.subjects))
