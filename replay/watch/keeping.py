"""Keeping what an audit found: its result in the state, its page, and its findings."""

import time
from collections.abc import Mapping
from dataclasses import replace

from replay.report import Report
from replay.version import __version__
from replay.watch.auditing import Task, Try
from replay.watch.desk import Desk
from replay.watch.log import complaints_of
from replay.watch.protocol import Page
from replay.watch.results import OVERDUE_SECONDS, causes_of
from replay.watch.state import Kind, Result, Status
from replay.watch.survey import short_digest


def keep(desk: Desk, task: Task, attempt: Try, evidence: Mapping[str, object] | None = None) -> bool:
    """Returns whether the result is news. `evidence` has the records and rows that a step's audit had, by link.

    An attempt that met trouble never replaces one that did not.
    """
    result = task.result
    now = result.tried_at = time.time()
    if attempt.is_troubled:
        result.trouble = attempt.note
        if result.status is Status.QUEUED:
            _set_status(result, attempt, now)
        return False
    is_news = False
    if attempt.report:
        _keep_findings(desk, task, attempt.report, evidence or {})
        is_news = _keep_report(desk, task, attempt, attempt.report, evidence or {})
    attempt = _in_hindsight(desk, task, attempt, now)
    is_news = is_news or (attempt.status, attempt.note) != (result.status, result.note)
    _set_status(result, attempt, now)
    result.doubts = result.doubts + 1 if _is_doubted(task, attempt) else 0
    result.command = "" if result.status is Status.PASSED else task.command
    result.trouble = ""
    result.is_due = False
    result.depth = desk.orders.options.depth
    result.release = __version__
    return is_news


def _is_doubted(task: Task, attempt: Try) -> bool:
    checks = attempt.report.checks if attempt.report else ()
    has_doubt = any(check.undecided and check.status == "warn" for check in checks)
    return attempt.status is Status.UNDECIDED and (has_doubt or not task.may_have_gaps)


def _in_hindsight(desk: Desk, task: Task, attempt: Try, now: float) -> Try:
    """What earlier visits know that this attempt does not."""
    result = task.result
    if attempt.status is not Status.MISMATCH and (standing := desk.log.mismatches_of(task.page)):
        note = f"finding {standing[0].number} stands, since its evidence can no longer be checked"
        return replace(attempt, status=Status.MISMATCH, note=note)
    if attempt.status is not Status.AWAITED:
        return attempt
    if attempt.report is None and result.verdict:
        # Its file is gone from the site and from the store. What we found in it stands.
        return replace(attempt, status=result.status, note=result.note)
    if result.is_backlog and now - desk.state.started_at > OVERDUE_SECONDS:
        return replace(attempt, status=Status.UNOBTAINABLE)
    return attempt


def _set_status(result: Result, attempt: Try, now: float) -> None:
    if attempt.status is not result.status:
        result.since = now
    result.status = attempt.status
    result.note = attempt.note


def _keep_findings(desk: Desk, task: Task, report: Report, evidence: Mapping[str, object]) -> None:
    log = desk.log
    log.close_mended(task.page, report, evidence)
    if failed := log.new_failures(task.page, report, repeats_steps=task.repeats_steps):
        title = f"{task.title} is a mismatch{_in_plain_words(report)}"
        finding = log.add(Kind.MISMATCH, title, causes_of(failed), task.command, subjects=[task.page], report=report)
        finding.causes = {check.id: sorted(complaints_of(check).elements()) for check in failed}
        finding.links = sorted(evidence)
        finding.as_of = None if task.may_have_gaps else finding.found_at


def _in_plain_words(report: Report) -> str:
    """For the one fault that decides who is paid."""
    gate = report.sections.get("gate") or {}
    if not any(check.id == "gate.decision" and check.status == "fail" for check in report.checks):
        return ""
    crowned = [entry["uid"] for entry in gate.get("entries", ()) if entry["published_status"] == "winner"]
    if crowned and gate.get("winner_uid") not in (None, *crowned):
        return f": UID {crowned[0]} was crowned, but its own outcomes make UID {gate['winner_uid']} the winner"
    ours, theirs = gate.get("decision"), gate.get("published_decision")
    return (
        f": it was published as {theirs.upper()}, but its own grades give {ours.upper()}"
        if ours and theirs and ours != theirs
        else ""
    )


def _keep_report(desk: Desk, task: Task, attempt: Try, report: Report, evidence: Mapping[str, object]) -> bool:
    """Returns whether its page had to be written."""
    result = task.result
    found = [report.scope, report.summary, report.not_checked, [check.to_dict() for check in report.checks]]
    digest = short_digest([found, report.sections.get("standing"), task.command, evidence])
    is_news = digest != result.digest
    if is_news:
        page = Page(task.page, result.tried_at, task.command, attempt.status)
        desk.orders.pages.write_report(desk.state, page, report)
        result.audited_at = page.audited_at
        result.digest = digest
    result.verdict = report.verdict.value
    result.warnings = sum(check.status == "warn" and not check.undecided for check in report.checks)
    return is_news
