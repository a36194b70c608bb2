"""A watch's state as its index and its list of steps show it."""

from collections import Counter
from typing import Any

from replay.rendering.standing import standing_view
from replay.watch.log import BLINDING
from replay.watch.state import Finding, Kind, Result, State, Status, Track, history_page, step_page
from replay.watch.summary import WORDS, counts_of, tracks_newest_first
from replay.wording import count, moment

FINDINGS_IN_FEED = 200
_TONES = {Status.PASSED: "pass", Status.MISMATCH: "fail", Status.UNDECIDED: "undecided"}
_WORDS_FOR_ONE = WORDS | {Status.MISMATCH: "mismatch"}
MEANINGS = {
    Status.UNDECIDED: "what is published is in doubt, or could not be read",
    Status.AWAITED: "a file that should follow is not published yet, and is asked for on each visit",
    Status.WITHHELD: "the protocol keeps a loser's batch private, so only the step's own figures were checked",
    Status.UNOBTAINABLE: "nothing failed, but the site no longer offers a file or the weights, or never did",
    Status.QUEUED: "the watch has yet to reach them",
}


def glance(state: State) -> tuple[str, str, str]:
    """The word at the top, its tone, and what it means. It claims no more than was audited."""
    holding = [each for each in state.findings if each.resolved_at is None]
    mismatches = [each for each in holding if each.kind is Kind.MISMATCH]
    kinds = {each.kind for each in holding}
    opened = [each for each in holding if each.is_open]
    if mismatches:
        seen = "" if any(each.is_open for each in mismatches) else " Whoever keeps this watch has acknowledged it."
        return "mismatch", "mismatch", f"Something published contradicts itself or our recomputation.{seen}"
    if Kind.OUTAGE in kinds:
        since = f"What follows is as of {moment(state.read_at)}." if state.read_at else "Nothing was audited."
        return "unreachable", "inconclusive", f"The site cannot be read. {since}"
    if Kind.UNKNOWN_PROTOCOL in kinds:
        return "unknown protocol", "inconclusive", "No new step is being audited."
    if Kind.STOPPED in kinds:
        return "stopped", "inconclusive", "The last visit could not be finished, so what follows may be out of date."
    if opened:
        return "attention", "inconclusive", f"No mismatch stands, but {count(len(opened), 'finding')} should be read."
    if kinds & {Kind.UNREADABLE, Kind.UNDECIDED}:
        return "incomplete", "muted", "No mismatch stands, but some cannot be made or decided, as was acknowledged."
    steps = [result for track in state.tracks.values() for result in track.steps.values()]
    passed = sum(result.counts_as is Status.PASSED for result in steps)
    rest = "" if passed == len(steps) else " The rest could not be audited in full, and are counted apart below."
    if not passed:
        return "nothing passed", "muted", "No finding is open, but no step has been audited in full either."
    return (
        "consistent",
        "",
        f"No finding is open. {passed:,} of {count(len(steps), 'step')} passed at depth {state.depth}.{rest}",
    )


def _fate(finding: Finding) -> str:
    if finding.resolved_at is not None:
        return f"no longer holds, since {moment(finding.resolved_at)}"
    if finding.acknowledged_at is not None:
        return f"acknowledged at {moment(finding.acknowledged_at)}"
    return "open" if finding.is_open else "noted"


def _row(label: str, page: str, result: Result) -> dict[str, Any]:
    warnings = count(result.warnings, "warning") if result.warnings else ""
    status = result.counts_as
    return {
        "label": label,
        "page": page if result.verdict else None,
        "status": result.verdict if status is Status.PASSED else _WORDS_FOR_ONE[status],
        "tone": _TONES.get(status, "skipped"),
        "note": result.trouble or result.note or warnings,
        "warnings": warnings,
        "outcome": result.outcome,
    }


def _track_view(name: str, track: Track) -> dict[str, Any]:
    results = [result for _, result in sorted(track.steps.items(), reverse=True)]
    checked = Counter(check_id for result in results for check_id in result.checked)
    unchecked = Counter(check_id for result in results for check_id in result.unchecked)
    counts = counts_of(track)
    return {
        "name": name,
        "noun": track.noun,
        "tiles": [(number, WORDS[status], _TONES.get(status, "skipped")) for status, number in counts.items()],
        "apart": [(number, WORDS[status], MEANINGS[status]) for status, number in counts.items() if status in MEANINGS],
        "rows": [_row(result.label, step_page(track, result), result) for result in results],
        "ledger": _row("ledger", history_page(track, "ledger"), track.ledger),
        "archive": _row("archive", history_page(track, "archive"), track.archive),
        "covered": [(text, checked[key], unchecked[key]) for key, text in track.main_checks.items() if checked[key]],
        "uncovered": [f"that {text}" for key, text in track.main_checks.items() if not checked[key]] + track.caveats,
        "compared_at": track.all_compared_at,
        "standing": standing_view(track.standing),
    }


def front_view(state: State) -> dict[str, Any]:
    def stands_out(finding: Finding) -> bool:
        is_lasting = finding.kind in (Kind.MISMATCH, *BLINDING)
        return finding.is_open or (is_lasting and finding.resolved_at is None)

    findings = sorted(state.findings, key=lambda each: (each.kind is not Kind.MISMATCH, -each.number))
    return {
        "state": state,
        "glance": glance(state),
        "current": [(each, _fate(each)) for each in findings if stands_out(each)],
        "past": [(each, _fate(each)) for each in reversed(state.findings) if not stands_out(each)],
        "tracks": [_track_view(name, track) for name, track in tracks_newest_first(state)],
    }
