"""Which of a track's audits are due. Marking one due is all that a change does, so no kill can lose it."""

from collections.abc import Collection, Iterable, Mapping, Set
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


def recent_steps(track: Track) -> list[int]:
    return sorted(track.steps)[-RECENT_STEPS:]


def mark_due(track: Track, numbers: Iterable[int]) -> None:
    for number in numbers:
        if number in track.steps:
            track.steps[number].is_due = True


def note_changed(track: Track, numbers: Iterable[int]) -> None:
    """A file or a row of each of these steps is new or altered."""
    for number in track.steps.keys() & set(numbers):
        track.steps[number].is_due = True
        track.steps[number].is_archived = False


def note_news(track: Track) -> None:
    """Something on the site has changed. That may settle a recent step, or undo a mismatch."""
    track.archive.is_due = True
    track.ledger.is_due = True
    mark_due(track, (number for number in recent_steps(track) if track.steps[number].status in UNSETTLED))
    mark_due(track, newest_with(track, (Status.MISMATCH, Status.UNDECIDED)))


def newest_with(track: Track, statuses: Collection[Status]) -> list[int]:
    return sorted(number for number, result in track.steps.items() if result.status in statuses)[-RETRIES_A_VISIT:]


def changed_rows(track: Track, rows: Mapping[int, Mapping[str, Any]]) -> dict[int, dict[str, str]]:
    """The digests of each step that has a new or altered row. A listing drops old rows, which is no change."""
    changed = {}
    for number, of_step in rows.items():
        known = track.rows.get(number, {})
        digests = known | {link: short_digest(row) for link, row in of_step.items()}
        if digests != known:
            changed[number] = digests
    return changed


def _is_outgrown(result: Result, depth: str) -> bool:
    is_shallow = result.depth in DEPTHS and DEPTHS.index(result.depth) < DEPTHS.index(depth)
    return is_shallow or (result.status in UNSETTLED and result.release != __version__)


def mark_outdated(track: Track, depth: str, written: Set[str], now: float) -> None:
    """Results that are too shallow, have lost their page, or were left unsettled long ago or by another release."""
    pages = {step_page(track, result): result for result in track.steps.values()}
    pages |= {history_page(track, "ledger"): track.ledger, history_page(track, "archive"): track.archive}
    stale: list[Result] = []
    for page, result in pages.items():
        if result.verdict and page not in written:
            result.digest = ""
            result.is_due = True
        elif _is_outgrown(result, depth):
            result.is_due = True
        elif result.status in UNSETTLED and is_stale(result, now):
            stale.append(result)
    stale.sort(key=lambda result: (UNSETTLED.index(result.status), result.tried_at))
    for result in stale[:RETRIES_A_VISIT]:
        result.is_due = True
