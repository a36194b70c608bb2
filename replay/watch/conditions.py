"""The findings that last as long as their cause: an outage, what cannot be read, and what cannot be decided.

Each is worked out from the state at the end of a visit, so a kill neither loses nor repeats one.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from replay.watch.desk import Desk
from replay.watch.edits import MOST_APART
from replay.watch.results import OVERDUE_SECONDS
from replay.watch.schedule import recent_steps
from replay.watch.state import Kind, Result, State, Status, history_page, step_page, step_title
from replay.wording import count, moment

APPLYING_SECONDS = 3600
"""Our choice: the longest that a doubt is held back while the publisher says that it is moving the head."""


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
        log.forget_mended(Kind.UNREADABLE, troubles)
    new = log.uncovered(Kind.UNREADABLE, dict.fromkeys(troubles, ()))
    if not new:
        return
    finding = next((each for each in log.standing(Kind.UNREADABLE) if each.is_open), None)
    if finding is None:
        details = [troubles[subject] for subject in new]
        title = "Some files could not be read"
        finding = log.add(Kind.UNREADABLE, title, details, desk.orders.watch_command, subjects=new)
    finding.causes |= {subject: [] for subject in new}


def _why_undecided(subject: _Subject, now: float) -> str | None:
    result = subject.result
    if result.status is Status.UNDECIDED and result.doubts and not result.trouble:
        return result.note
    is_overdue = subject.is_step and not result.is_backlog and now - result.since > OVERDUE_SECONDS
    if result.status is Status.AWAITED and is_overdue:
        return f"{result.note} (awaited since {moment(result.since)})"
    return None


def _may_be_in_motion(subject: _Subject, now: float) -> bool:
    """Whether moving the head could explain it. That never takes long, and never spoils a field."""
    result = subject.result
    return subject.is_moving and set(result.doubts.values()) == {"warn"} and now - result.since < APPLYING_SECONDS


def note_undecided(desk: Desk, *, is_applying: bool) -> None:
    """A history's files are copied one by one, so a doubt on them must be met on two visits to be a finding."""
    log, now = desk.log, time.time()
    subjects = {each.page: each for each in _subjects(desk.state)}
    reasons = {page: reason for page, each in subjects.items() if (reason := _why_undecided(each, now))}
    untried = {page for page, each in subjects.items() if each.result.trouble}
    log.forget_mended(Kind.UNDECIDED, reasons.keys() | untried)
    confirmed = []
    for page in log.uncovered(Kind.UNDECIDED, {page: subjects[page].result.doubts for page in reasons}):
        subject = subjects[page]
        if is_applying and _may_be_in_motion(subject, now):
            continue
        if subject.is_step or subject.result.times_doubted > 1:
            confirmed.append(subject)
        else:
            subject.result.is_due = True
            desk.unconfirmed.append(f"{subject.title} is in doubt, and is audited again next time: {reasons[page]}")
    for group in [confirmed] if len(confirmed) > MOST_APART else [[each] for each in confirmed]:
        _add_undecided(desk, group, reasons)


def _add_undecided(desk: Desk, group: Sequence[_Subject], reasons: Mapping[str, str]) -> None:
    first = group[0]
    title = f"{count(len(group), 'audit') if group[1:] else first.title} cannot be decided"
    details = [f"{each.title}: {reasons[each.page]}" for each in group] if group[1:] else [reasons[first.page]]
    finding = desk.log.add(Kind.UNDECIDED, title, details, first.result.command, subjects=(each.page for each in group))
    finding.causes = {each.page: sorted(each.result.doubts) for each in group}
