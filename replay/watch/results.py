"""What an audit's report means to a watch: passed, a mismatch, in doubt, or only short of a file."""

from collections.abc import Collection, Iterable

from replay.report import Report
from replay.trust import Check, Verdict
from replay.watch.state import Result, Status
from replay.wording import brief, printable, redact

TEXT_LENGTH = 600
FIRST_RETRY_SECONDS = 20 * 3600
"""What is unsettled is tried again after this long, then after twice as long each time, even if nothing changed."""
OVERDUE_SECONDS = 3 * 24 * 3600
"""Our choice: how long a late file is awaited in silence. A reveal may honestly wait a day."""
UNSETTLED = (Status.MISMATCH, Status.UNDECIDED, Status.AWAITED, Status.UNOBTAINABLE)
"""In the order in which they are worth another try."""


def clean(text: object) -> str:
    """Text that may be the publisher's, as a watch keeps it: one line of bounded length, with no secret."""
    return brief(printable(redact(str(text))), TEXT_LENGTH)


def status_of(report: Report, late_checks: Collection[str], require: Collection[str] = ()) -> Status:
    """A step is counted apart only if files that are plainly absent are all that stands in its way."""
    if report.verdict is Verdict.MISMATCH:
        return Status.MISMATCH
    if not report.exit_code:
        return Status.PASSED
    undecided = [check for check in report.checks if check.undecided]
    if not undecided or any(not check.lacks_file or check.id in require for check in undecided):
        return Status.UNDECIDED
    if report.sections.get("withheld"):
        return Status.WITHHELD
    if any(check.id in late_checks for check in undecided):
        return Status.AWAITED
    return Status.UNOBTAINABLE


def coverage_of(report: Report, main_checks: Collection[str]) -> tuple[list[str], list[str]]:
    """The main checks that were made, and those that should have been. Beside a failure, a doubt counts as made."""
    made, missed = [], []
    for check in report.checks:
        has_looked = check.status != "skipped" and report.verdict is Verdict.MISMATCH
        if check.id in main_checks and (check.is_ground_for_pass or has_looked):
            made.append(check.id)
        elif check.id in main_checks and check.undecided:
            missed.append(check.id)
    return made, missed


def troubled_checks(report: Report, late_checks: Collection[str] = ()) -> list[Check]:
    """Those that failed, or else those that are undecided, with doubts first and then late files."""
    failed = [check for check in report.checks if check.status == "fail"]
    undecided = [check for check in report.checks if check.undecided]
    return failed or sorted(undecided, key=lambda check: (check.lacks_file, check.id not in late_checks))


def causes_of(checks: Iterable[Check]) -> list[str]:
    """Each cause once, under the id of the first check that it stopped."""
    by_detail: dict[str, str] = {}
    for check in checks:
        by_detail.setdefault(check.detail, check.id)
    return [clean(f"{check_id}: {detail}") for detail, check_id in by_detail.items()]


def is_stale(result: Result, now: float) -> bool:
    """Whether an unsettled result has waited its time."""
    return now - result.tried_at > max(FIRST_RETRY_SECONDS, result.tried_at - result.since)
