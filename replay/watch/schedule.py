"""Which of a track's audits are due. Marking one due is all that a change does, so no kill can lose it."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from replay.audit.options import DEPTHS
from replay.version import __version__
from replay.watch.results import UNSETTLED, is_stale
from replay.watch.state import Result, Status, Track, history_page, step_page
from replay.watch.survey import short_digest

RECENT_STEPS = 3
"""The files of this many of the newest steps may still be on their way."""
RETRIES_A_VISIT = 8
"""Of old results, for no reason but their age or news elsewhere. An audit can take minutes."""


def recent_steps(track: Track) -> set[int]:
    """A step that an index names, and that has no file, does not make the others old."""
    real = [number for number, result in track.steps.items() if result.verdict or result.status is Status.QUEUED]
    return {*sorted(real)[-RECENT_STEPS:], *sorted(track.steps)[-RECENT_STEPS:]}


def forget_depths(track: Track) -> None:
    """Under other terms, no step has been audited to any depth."""
    for result in track.steps.values():
        result.depth = ""
        result.is_due = True


def note_changed(track: Track, numbers: Iterable[int]) -> None:
    """A file or a row of each of these steps is new or altered."""
    for number in track.steps.keys() & set(numbers):
        track.steps[number].is_due = True
        track.steps[number].is_archived = False


def note_news(track: Track, depth: str, open_subjects: Set[str]) -> None:
    """Something on the site has changed. That may settle a recent step, or end an open finding on an older one.

    A replay costs too much to repeat on that chance alone.
    """
    track.archive.is_due = True
    track.ledger.is_due = True
    _retry(track, (number for number in recent_steps(track) if track.steps[number].status in UNSETTLED), depth)
    if depth != "full":
        in_question = [number for number, result in track.steps.items() if step_page(track, result) in open_subjects]
        _retry(track, sorted(in_question)[-RETRIES_A_VISIT:], depth)


def note_new_weights(track: Track, depth: str) -> None:
    lacking = (Status.UNOBTAINABLE, Status.UNDECIDED)
    numbers = sorted(number for number, result in track.steps.items() if result.status in lacking)
    _retry(track, numbers[-RETRIES_A_VISIT:], depth)


def _retry(track: Track, numbers: Iterable[int], depth: str) -> None:
    for number in numbers:
        if _levels_short(track.steps[number], depth) >= 0:
            track.steps[number].is_due = True


def _levels_short(result: Result, depth: str) -> int:
    """Negative if the result is of a deeper audit, which a shallower one cannot improve on."""
    return DEPTHS.index(depth) - DEPTHS.index(result.depth) if result.depth in DEPTHS else 0


def changed_rows(track: Track, rows: Mapping[int, Mapping[str, Any]]) -> dict[int, dict[str, str]]:
    """The digests of each step that has a new or altered row. A listing drops old rows, which is no change."""
    changed = {}
    for number, of_step in rows.items():
        known = track.rows.get(number, {})
        digests = known | {link: short_digest(row) for link, row in of_step.items()}
        if digests != known:
            changed[number] = digests
    return changed


def _by_page(track: Track) -> dict[str, Result]:
    pages = {step_page(track, result): result for result in track.steps.values()}
    return pages | {history_page(track, "ledger"): track.ledger, history_page(track, "archive"): track.archive}


def note_closed_mismatch(track: Track, has_finding: Callable[[str], bool]) -> None:
    """A mismatch with no finding of its own was told of in another's, which may be the one that has closed."""
    for page, result in _by_page(track).items():
        if result.status is Status.MISMATCH and not has_finding(page):
            result.is_due = True


def mark_outdated(track: Track, depth: str, written: Set[str], now: float) -> None:
    """Results that are too shallow, have lost their page, or were left unsettled long ago or by another release."""
    stale: list[Result] = []
    for page, result in _by_page(track).items():
        is_worth_a_retry = result.status in UNSETTLED and _levels_short(result, depth) == 0
        if result.verdict and page not in written:
            result.digest = ""
            result.is_due = True
        if _levels_short(result, depth) > 0 or (is_worth_a_retry and result.release != __version__):
            result.is_due = True
        elif is_worth_a_retry and is_stale(result, now):
            stale.append(result)
    stale.sort(key=lambda result: (UNSETTLED.index(result.status), result.tried_at))
    for result in stale[:RETRIES_A_VISIT]:
        result.is_due = True
