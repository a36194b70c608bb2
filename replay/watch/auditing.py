"""Running one audit for a watch, and telling a fault of the site from trouble on the way to it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from replay.audit.reporting import finished
from replay.errors import InputError, NoRoomError, NotFoundError, RefusedError, explain
from replay.report import Report
from replay.sources.traffic import Traffic, listening
from replay.trust import Check
from replay.watch.desk import Desk
from replay.watch.protocol import Watched
from replay.watch.results import causes_of, clean, status_of, troubled_checks
from replay.watch.state import Result, Status


@dataclass(frozen=True)
class Task:
    """A step, a ledger or an archive."""

    page: str
    title: str
    command: str
    result: Result
    run: Callable[[], Report]
    require: tuple[str, ...] = ()
    is_recent: bool = False
    is_history: bool = False
    """It is of all the steps, and may find what one step's own audit does."""
    may_have_gaps: bool = False
    """Dead links are ordinary in an archive, so only a doubt of what it did fetch is worth a finding."""


@dataclass(frozen=True)
class Try:
    report: Report | None
    status: Status
    note: str
    traffic: Traffic
    is_troubled: bool
    """The network or this machine was at fault, and not what is published."""


@dataclass
class Auditor:
    desk: Desk
    watched: Watched
    lacks_listing: bool = False
    """A listing could not be read on this visit, which may leave any audit undecided."""

    def audit(self, task: Task) -> Try:
        """Raises OutageError, with the task still due, if the site goes down meanwhile."""
        attempt = self._try(task)
        if attempt.is_troubled:
            self.desk.manifest_now()
        elif attempt.status in (Status.MISMATCH, Status.UNDECIDED) and attempt.note != task.result.note:
            attempt = self._once_settled(task, attempt)
        return attempt

    def _once_settled(self, task: Task, attempt: Try) -> Try:
        """A site's files are copied one by one, so for a minute or two after a step they may honestly disagree."""
        seconds = self.watched.pace(self.desk.manifest_now()).seconds_to_settle
        if seconds <= 0 or self.desk.has_waited:
            return attempt
        self.desk.progress.note(f"{task.title} does not add up, but the site may be changing; waiting {seconds:.0f} s")
        time.sleep(seconds)
        attempt = self._try(task)
        # A fault that outlasts the wait shows that the site is not in the middle of a copy.
        self.desk.has_waited = attempt.status in (Status.MISMATCH, Status.UNDECIDED)
        return attempt

    def _try(self, task: Task) -> Try:
        with listening() as traffic:
            try:
                report = finished(task.run(), task.require)
            # Not even a fault of ours in one audit may stop the others.
            except Exception as error:
                return _without_report(task, error, traffic)
        status = status_of(report, self.watched.late_checks, task.require)
        causes = causes_of(troubled_checks(report, self.watched.late_checks))
        is_troubled = status is Status.UNDECIDED and (bool(traffic.unanswered) or self.lacks_listing)
        return Try(report, status, causes[0] if causes else "", traffic, is_troubled)


def _without_report(task: Task, error: Exception, traffic: Traffic) -> Try:
    """A bucket refuses a file that it lacks, which is believed only of a file that may still be on its way."""
    note = clean(explain(error))
    is_refused = any(isinstance(each, RefusedError) for each in (error, error.__context__))
    if isinstance(error, NotFoundError) and not traffic.unanswered and (task.is_recent or not is_refused):
        return Try(None, Status.AWAITED, note, traffic, is_troubled=False)
    if not isinstance(error, InputError) or isinstance(error, NoRoomError) or traffic.unanswered:
        return Try(None, Status.UNDECIDED, note, traffic, is_troubled=True)
    # It gets a page, so that an earlier audit's is not left standing.
    check = Check("watch.audit", "skipped", note, undecided=True)
    report = finished(Report(task.title.lower(), "nothing, since a file is malformed", (check,)))
    return Try(report, Status.UNDECIDED, note, traffic, is_troubled=False)
