"""A visit as one report: the findings that count, what was audited, and how much of the run is covered."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from replay.audit.reporting import finished
from replay.report import Report
from replay.trust import EXIT_NO_REPORT, Check, Verdict, worst_exit_code
from replay.watch.announce import finding_as_json
from replay.watch.desk import Desk
from replay.watch.log import Log, exit_code, exit_code_of
from replay.watch.state import Finding, Kind, State, Status, Track, step_page
from replay.wording import count, join_truncated, moment

WORDS = {
    Status.PASSED: "passed",
    Status.MISMATCH: "mismatched",
    Status.UNDECIDED: "undecided",
    Status.AWAITED: "awaiting a file",
    Status.WITHHELD: "withheld",
    Status.UNOBTAINABLE: "not obtainable",
    Status.QUEUED: "not audited yet",
}
DETAILS_SHOWN = 3
STEPS_NAMED = 6


@dataclass(frozen=True)
class Summary:
    report: Report
    exit_code: int
    has_news: bool
    has_new_findings: bool
    has_backlog: bool
    """The visit ran out of time, so the next should follow at once."""
    errors: tuple[str, ...]
    """The watch's own, which no finding reports."""


def counts_of(track: Track) -> dict[Status, int]:
    """In the order of `WORDS`, and without the zeros."""
    counts = Counter(result.counts_as for result in track.steps.values())
    return {status: counts[status] for status in WORDS if counts[status]}


def coverage(track: Track) -> str:
    """Such as "6 rounds: 5 passed, 1 not obtainable"."""
    parts = ", ".join(f"{number:,} {WORDS[status]}" for status, number in counts_of(track).items())
    return f"{count(len(track.steps), track.noun)}: {parts}" if parts else f"no {track.noun} yet"


def tracks_newest_first(state: State) -> list[tuple[str, Track]]:
    return sorted(state.tracks.items(), key=lambda item: item[0] != state.protocol)


def _scope(log: Log) -> str:
    state = log.state
    covered = "; ".join(coverage(track) for _, track in tracks_newest_first(state)) or "no step was audited"
    mismatches = log.standing(Kind.MISMATCH)
    parts = [f"at depth {state.depth}, {covered}"]
    if mismatches and not any(each.is_open for each in mismatches):
        parts.append("every mismatch is acknowledged")
    for name, track in tracks_newest_first(state):
        if track.steps and track.ledger.status not in (Status.PASSED, Status.MISMATCH):
            parts.append(f"the ledger of {name} could not be checked in full")
    if log.standing(Kind.UNREADABLE):
        parts.append("some files cannot be read")
    return "; ".join(parts)


def gaps(state: State) -> list[str]:
    """What the audits as a whole do not show."""
    lines = []
    for name, track in state.tracks.items():
        ran = {check_id for result in track.steps.values() for check_id in result.checked}
        never = [text for check_id, text in track.main_checks.items() if check_id not in ran]
        if track.steps:
            whose = f"{name}: " if len(state.tracks) > 1 else ""
            lines += [f"{whose}that {text}" for text in never] + [whose + "; ".join(track.caveats)]
    return lines


def _finding_check(finding: Finding) -> Check:
    code = exit_code_of(finding)
    detail = f"{finding.title} (finding {finding.number}): {join_truncated(finding.details, DETAILS_SHOWN, '; ')}"
    if code == Verdict.MISMATCH.exit_code:
        return Check(f"watch.{finding.kind}", "fail", detail)
    return Check(f"watch.{finding.kind}", "warn", detail, undecided=bool(code), advice=True)


def _news(desk: Desk) -> Iterator[str]:
    """A step that is the subject of a finding is not named again."""
    for name, track in tracks_newest_first(desk.state):
        audited = [result for _, result in sorted(track.steps.items()) if step_page(track, result) in desk.audited]
        for status in (Status.PASSED, Status.AWAITED, Status.WITHHELD, Status.UNOBTAINABLE):
            labels = [result.label for result in audited if result.status is status]
            if len(labels) > STEPS_NAMED:
                yield f"{WORDS[status].capitalize()}: {len(labels):,} {name}, from {labels[0]} to {labels[-1]}."
            elif labels:
                yield f"{WORDS[status].capitalize()}: {name if labels[1:] else track.noun} {', '.join(labels)}."
    yield from (f"{text}." for text in desk.unconfirmed)
    for finding in desk.log.resolved:
        yield f"Finding {finding.number} no longer holds: {finding.title}."
    if desk.rewritten:
        yield f"Written again, as the protocol allows: {join_truncated(desk.rewritten, DETAILS_SHOWN)}."


def _section(desk: Desk, shown: list[Finding], code: int) -> dict[str, Any]:
    state = desk.state
    return {
        "visited_at": moment(state.visited_at),
        "exit_code": code,
        "protocol": state.protocol,
        "audited": {page: result.status.value for page, result in desk.audited.items()},
        "compared": desk.compared,
        "counts": {name: {key.value: n for key, n in counts_of(track).items()} for name, track in state.tracks.items()},
        "findings": [finding_as_json(state, each) | {"is_new": each.is_new, "is_open": each.is_open} for each in shown],
    }


def summarise(desk: Desk, failure: str | None = None) -> Summary:
    """`failure` is why the visit could not be saved."""
    state = desk.state
    shown = [each for each in state.findings if each.is_new or each.is_open or exit_code_of(each)]
    shown.sort(key=lambda each: (not exit_code_of(each), not each.is_new, -each.number))
    errors = tuple(filter(None, (failure, desk.command_error)))
    codes = [*(EXIT_NO_REPORT for _ in errors), *(Verdict.INCONCLUSIVE.exit_code for _ in desk.unconfirmed)]
    code = worst_exit_code([exit_code(state.findings), *codes])
    checks = [*map(_finding_check, shown), *(Check("watch.saved", "skipped", text, undecided=True) for text in errors)]
    checks += [Check("watch.unconfirmed", "warn", text, undecided=True) for text in desk.unconfirmed]
    if not code:
        detail = f"the listings were read, and {count(desk.compared, 'record')} held against the source"
        checks.append(Check("watch.source", "pass", detail, ran_through=True))
    report = Report(
        subject=f"watch of {state.source}",
        scope=_scope(desk.log),
        checks=tuple(checks),
        summary=tuple(_news(desk)),
        not_checked=tuple(gaps(state)),
        sections={"watch": _section(desk, shown, code), "source": {"url": state.source}},
    )
    has_backlog = desk.is_out_of_time and any(
        result.is_due and not result.trouble for track in state.tracks.values() for result in track.steps.values()
    )
    has_new_findings = any(each.is_new for each in shown)
    has_news = bool(report.summary or errors or desk.audited) or has_new_findings
    return Summary(finished(report), code, has_news, has_new_findings, has_backlog, errors)
