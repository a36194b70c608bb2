"""Keeping what an audit found: its result in the state, its page, and its findings."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from replay.audit.options import DEPTHS
from replay.report import Report
from replay.trust import Check
from replay.version import __version__
from replay.watch.auditing import Task, Try
from replay.watch.desk import Desk
from replay.watch.log import MOST_COMPLAINTS, complaints_of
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
    if attempt.report:
        result.doubts = _doubts(task, attempt.status, attempt.report)
    result.times_doubted = result.times_doubted + 1 if result.doubts else 0
    result.command = "" if result.status is Status.PASSED else task.command
    result.trouble = ""
    result.is_due = False
    result.depth = desk.orders.options.depth
    result.release = __version__
    return is_news


def _doubts(task: Task, status: Status, report: Report) -> dict[str, str]:
    undecided: dict[str, str] = {check.id: check.status for check in report.checks if check.undecided}
    if status is not Status.UNDECIDED or (task.may_have_gaps and "warn" not in undecided.values()):
        return {}
    return undecided or {"watch.audit": "skipped"}


def _in_hindsight(desk: Desk, task: Task, attempt: Try, now: float) -> Try:
    """What earlier visits know that this attempt does not."""
    result = task.result
    if attempt.status is not Status.MISMATCH and (standing := desk.log.mismatches_of(task.page)):
        note = f"finding {standing[0].number} stands, since its evidence can no longer be checked"
        return replace(attempt, status=Status.MISMATCH, note=note)
    if attempt.status is not Status.AWAITED:
        return attempt
    if attempt.report is None and result.verdict:
        # Its file is gone from the site and from the store. What we found in it stands, as deep as that went.
        is_deep_enough = result.depth in DEPTHS[DEPTHS.index(desk.orders.options.depth) :]
        if is_deep_enough:
            return replace(attempt, status=result.status, note=result.note)
        return replace(attempt, status=Status.UNOBTAINABLE)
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
    log.close_mended(task.page, report, evidence, is_history=task.is_history)
    if failed := log.new_failures(task.page, report, is_history=task.is_history):
        title = f"{task.title} is a mismatch{_in_plain_words(report)}"
        finding = log.add(Kind.MISMATCH, title, causes_of(failed), task.command, subjects=[task.page], report=report)
        finding.causes = {check.id: sorted(complaints_of(check).elements()) for check in failed}
        finding.links = _named_in(failed, evidence)
        finding.as_of = None if task.may_have_gaps else finding.found_at


def _named_in(failed: Sequence[Check], evidence: Mapping[str, object]) -> list[str]:
    """The evidence that the complaints speak of. They may name a record by its file's name alone."""
    said = " ".join(text for check in failed for text in (check.detail, *check.complaints[:MOST_COMPLAINTS]))
    return sorted(link for link, read in evidence.items() if (link.rpartition("/")[2] if read else link) in said)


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
        result.digest = digest
    result.verdict = report.verdict.value
    result.warnings = sum(check.status == "warn" and not check.undecided for check in report.checks)
    return is_news
