"""The findings that last as long as their cause: an outage, what cannot be read, and what cannot be decided.

Each is worked out from the state at the end of a visit, so a kill neither loses nor repeats one.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from replay.watch.desk import Desk
from replay.watch.edits import MOST_APART
from replay.watch.results import OVERDUE_SECONDS
from replay.watch.schedule import recent_steps
from replay.watch.state import Kind, Result, State, Status, history_page, step_page, step_title
from replay.wording import count, moment


@dataclass(frozen=True)
class _Subject:
    page: str
    title: str
    result: Result
    is_moving: bool
    """A step that is under way could still change its result."""
    is_step: bool = False


def _subjects(state: State) -> Iterator[_Subject]:
    for name, track in state.tracks.items():
        yield _Subject(history_page(track, "ledger"), f"The ledger of {name}", track.ledger, is_moving=True)
        yield _Subject(history_page(track, "archive"), f"The archive of {name}", track.archive, is_moving=True)
        recent = recent_steps(track)
        for number, result in sorted(track.steps.items(), reverse=True):
            yield _Subject(step_page(track, result), step_title(track, result), result, number in recent, is_step=True)


def note_outage(desk: Desk, reason: str) -> None:
    if not desk.log.standing(Kind.OUTAGE):
        desk.log.add(Kind.OUTAGE, "The site cannot be read", [reason], desk.orders.watch_command)


def note_stop(desk: Desk, reason: str) -> None:
    """For a fault that is no file's and no audit's, such as a full disk."""
    if not desk.log.standing(Kind.STOPPED):
        desk.log.add(Kind.STOPPED, "The visit could not be finished", [reason], desk.orders.watch_command)


def note_unreadable(desk: Desk, *, has_tried_all: bool) -> None:
    """While one such finding is open, it takes in all further trouble, which most likely has the same cause."""
    log = desk.log
    troubles = dict(desk.faults)
    for track in desk.state.tracks.values():
        troubles |= {link: record.fault for link, record in track.records.items() if record.fault}
    troubles |= {each.page: each.result.trouble for each in _subjects(desk.state) if each.result.trouble}
    if has_tried_all:
        log.resolve_apart_from(Kind.UNREADABLE, troubles)
    new = log.uncovered(Kind.UNREADABLE, troubles)
    if not new:
        return
    if finding := next((each for each in log.standing(Kind.UNREADABLE) if each.is_open), None):
        finding.subjects += new
        return
    details = [troubles[subject] for subject in new]
    log.add(Kind.UNREADABLE, "Some files could not be read", details, desk.orders.watch_command, subjects=new)


def _why_undecided(subject: _Subject, now: float) -> str | None:
    result = subject.result
    if result.status is Status.UNDECIDED and result.doubts and not result.trouble:
        return result.note
    is_overdue = subject.is_step and not result.is_backlog and now - result.since > OVERDUE_SECONDS
    if result.status is Status.AWAITED and is_overdue:
        return f"{result.note} (awaited since {moment(result.since)})"
    return None


def note_undecided(desk: Desk, *, is_applying: bool) -> None:
    """While the publisher is moving the head, a new doubt on what that touches is not yet a finding."""
    log, now = desk.log, time.time()
    subjects = {each.page: each for each in _subjects(desk.state)}
    reasons = {page: reason for page, each in subjects.items() if (reason := _why_undecided(each, now))}
    untried = {page for page, each in subjects.items() if each.result.trouble}
    log.resolve_apart_from(Kind.UNDECIDED, reasons.keys() | untried)
    new = [subjects[page] for page in log.uncovered(Kind.UNDECIDED, reasons)]
    if is_applying:
        new = [each for each in new if not each.is_moving or now - each.result.since > OVERDUE_SECONDS]
    for each in [each for each in new if not each.is_step and each.result.doubts == 1]:
        # The files of a history are copied one by one, so a doubt on them must be met on two visits.
        new.remove(each)
        each.result.is_due = True
        desk.unconfirmed.append(f"{each.title} is in doubt, and is audited again on the next visit: {each.result.note}")
    if len(new) > MOST_APART:
        details = [f"{each.title}: {reasons[each.page]}" for each in new]
        title = f"{count(len(new), 'audit')} cannot be decided"
        log.add(Kind.UNDECIDED, title, details, new[0].result.command, subjects=(each.page for each in new))
        return
    for each in new:
        title = f"{each.title} cannot be decided"
        log.add(Kind.UNDECIDED, title, [reasons[each.page]], each.result.command, subjects=[each.page])
