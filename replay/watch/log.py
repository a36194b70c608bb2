"""The findings of a watch: when one is new, when it no longer holds, and what it does to the exit code."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from replay.errors import InputError
from replay.report import Report
from replay.trust import EXIT_NO_REPORT, Check, Verdict, worst_exit_code
from replay.watch.results import clean
from replay.watch.state import Finding, Kind, State, is_step_page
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

Conditions = Mapping[str, Collection[str]]
"""By subject, the ids of the checks that are held up, if it has any."""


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
    """An acknowledged finding covers only what it said. An open one also covers that in partly other words."""
    known, now = Counter(finding.causes.get(check.id, ())), complaints_of(check)
    is_reworded = finding.is_open and now.total() <= known.total() and bool(now & known)
    return now <= known or is_reworded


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

    def close_mended(self, subject: str, report: Report, evidence: Collection[str], *, is_history: bool) -> None:
        """Close each mismatch whose checks now pass, with all the evidence that they complained of.

        So taking a file down never closes a step's, and nor does leaving it out of a list. A history ordinarily lacks
        its oldest files, so there it is enough that a check ran to its end.
        """
        failed = {check.id for check in report.checks if check.status == "fail"}
        cleared = {
            check.id
            for check in report.checks
            if check.is_ground_for_pass or (is_history and check.lacks_file and check.ran_through)
        }
        mended = (each for each in self.mismatches_of(subject) if each.causes.keys() <= cleared - failed)
        self.resolve(each for each in mended if set(each.links) <= set(evidence))

    def new_failures(self, subject: str, report: Report, *, is_history: bool) -> list[Check]:
        """The failed checks that no finding has told of. Two steps may fail in the same words for two causes."""
        known = self.mismatches_of(subject)
        others = [each for each in self.standing(Kind.MISMATCH) if each not in known]
        said = _said_in(each for each in others if is_history or not is_step_page(each.subjects[0]))
        new = []
        for check in (check for check in report.checks if check.status == "fail"):
            if finding := next((each for each in known if _covers(each, check)), None):
                complaints = complaints_of(check)
                if not complaints <= Counter(finding.causes[check.id]):
                    finding.causes[check.id] = sorted(complaints.elements())
            elif not complaints_of(check) <= said:
                new.append(check)
        return new

    def uncovered(self, kind: Kind, present: Conditions) -> list[str]:
        """The subjects that no finding of a kind has told of. An acknowledged one covers only what it knew."""
        covered = {
            subject
            for finding in self.standing(kind)
            for subject, known in finding.causes.items()
            if finding.is_open or set(present.get(subject, ())) <= set(known)
        }
        return [subject for subject in present if subject not in covered]

    def forget_mended(self, kind: Kind, subjects: Collection[str]) -> None:
        """Keep in each finding of a kind only these subjects, and close one that is left with none."""
        for finding in self.standing(kind):
            finding.causes = {subject: known for subject, known in finding.causes.items() if subject in subjects}
        self.resolve(each for each in self.standing(kind) if not each.causes)
