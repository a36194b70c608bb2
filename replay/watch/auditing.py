"""Running one audit for a watch, and noting its result, its page and its findings."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from replay.audit.reporting import finished
from replay.errors import InputError, NoRoomError, NotFoundError, explain
from replay.report import Report
from replay.sources.traffic import Traffic, listening
from replay.version import __version__
from replay.watch.desk import Desk
from replay.watch.protocol import Page, Watched
from replay.watch.results import OVERDUE_SECONDS, causes_of, clean, status_of, troubled_checks
from replay.watch.state import Result, Status
from replay.watch.survey import short_digest


@dataclass(frozen=True)
class Task:
    """A step, a ledger or an archive."""

    page: str
    title: str
    command: str
    result: Result
    run: Callable[[], Report]
    require: tuple[str, ...] = ()
    repeats_steps: bool = False
    """A ledger may only say again what a step's audit has found."""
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
        if seconds <= 0:
            return attempt
        self.desk.progress.note(f"{task.title} does not add up, but a step has just closed; waiting {seconds:.0f} s")
        time.sleep(seconds)
        return self._try(task)

    def _try(self, task: Task) -> Try:
        with listening() as traffic:
            try:
                report = finished(task.run(), task.require)
            # Not even a fault of ours in one audit may stop the others.
            except Exception as error:
                return self._without_report(error, traffic)
        status = status_of(report, self.watched.late_checks, task.require)
        causes = causes_of(troubled_checks(report, self.watched.late_checks))
        is_troubled = status is Status.UNDECIDED and (bool(traffic.unanswered) or self.lacks_listing)
        return Try(report, status, causes[0] if causes else "", traffic, is_troubled)

    def _without_report(self, error: Exception, traffic: Traffic) -> Try:
        note = clean(explain(error))
        if isinstance(error, NotFoundError) and not traffic.unanswered:
            return Try(None, Status.AWAITED, note, traffic, is_troubled=False)
        is_malformed = isinstance(error, InputError) and not isinstance(error, NoRoomError)
        return Try(None, Status.UNDECIDED, note, traffic, is_troubled=not is_malformed or bool(traffic.unanswered))

    def note(self, task: Task, attempt: Try, rests_on: object = None) -> bool:
        """Returns whether the result is news. `rests_on` names the files that its page must be true of.

        An attempt that met trouble never replaces one that did not.
        """
        result = task.result
        now = time.time()
        result.tried_at = now
        if attempt.is_troubled:
            result.trouble = attempt.note
            if result.status is Status.QUEUED:
                self._set_status(result, attempt, now)
            return False
        attempt = self._in_hindsight(attempt, result, now)
        is_news = attempt.status is not result.status or attempt.note != result.note
        if attempt.report:
            is_news |= self._keep_report(task, attempt.report, rests_on, now)
        self._set_status(result, attempt, now)
        checks = attempt.report.checks if attempt.report else ()
        result.is_doubted = result.status is Status.UNDECIDED and (
            not task.may_have_gaps or any(check.undecided and check.status == "warn" for check in checks)
        )
        result.command = "" if result.status is Status.PASSED else task.command
        result.trouble = ""
        result.is_due = False
        result.depth = self.desk.orders.options.depth
        result.release = __version__
        return is_news

    def _in_hindsight(self, attempt: Try, result: Result, now: float) -> Try:
        if attempt.status is not Status.AWAITED:
            return attempt
        if attempt.report is None and result.verdict:
            # Its file is gone from the site and from the store. What we found in it stands.
            return replace(attempt, status=result.status, note=result.note)
        if result.is_backlog and now - self.desk.state.started_at > OVERDUE_SECONDS:
            return replace(attempt, status=Status.UNOBTAINABLE)
        return attempt

    def _set_status(self, result: Result, attempt: Try, now: float) -> None:
        if attempt.status is not result.status:
            result.since = now
        result.status = attempt.status
        result.note = attempt.note

    def _keep_report(self, task: Task, report: Report, rests_on: object, now: float) -> bool:
        result = task.result
        found = [report.scope, report.summary, report.not_checked, [each.to_dict() for each in report.checks]]
        digest = short_digest([found, report.sections.get("standing"), task.command, rests_on])
        is_news = digest != result.digest
        if is_news:
            self.desk.orders.pages.write_report(self.desk.state, Page(task.page, now, task.command), report)
            result.audited_at = now
            result.digest = digest
        result.verdict = report.verdict.value
        result.warnings = sum(check.status == "warn" and not check.undecided for check in report.checks)
        title = f"{task.title} is a mismatch"
        self.desk.log.note_report(task.page, title, task.command, report, repeats_steps=task.repeats_steps)
        return is_news
