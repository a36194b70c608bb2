"""Many steps in one run. Each finished one is noted in the store, so the same command goes on where it stopped."""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay.audit.adaptation import Adaptation
from replay.audit.audit import audit_step
from replay.audit.options import Options
from replay.audit.reporting import finished
from replay.audit.step import Outcome, PublishedStep, Role
from replay.errors import InputError, ReplayError
from replay.hashing import digest
from replay.progress import Progress
from replay.report import Report
from replay.store.files import write_json
from replay.store.store import Store
from replay.trust import EXIT_NO_REPORT, Basis, Check, Finding, Status, Verdict, conclude, worst_exit_code
from replay.version import __version__
from replay.wording import count, join_truncated, redact

FORMAT = {"format": "grpo-replay-runs", "version": 1}
NO_REPORT = "no report"
WITHHELD = "withheld"
SAVE_SECONDS = 5
"""Progress is saved after a step if this long has passed, since each save writes all of it."""
SOURCE_CHECK = "source.files"
WARNINGS_SHOWN = 8
_STATUSES: dict[str, Status] = {"mismatch": "fail", "exact": "pass", "consistent": "pass"}

Entry = dict[str, Any]
"""One step's result, as the store keeps it and the report lists it."""


@dataclass(frozen=True)
class Series:
    """Some of a publisher's numbered steps."""

    noun: str
    """What the publisher calls a step, and next what it calls a step's number."""
    number_name: str
    source_key: Sequence[str | None]
    """Names the source, so that `--since-last` remembers each apart."""
    range_key: Sequence[str]
    numbers: Sequence[int]
    absent: Sequence[int]
    """Numbers in the range that have no step."""
    unreadable: Sequence[str]
    """Why each file that lists steps could not be read. It may list one that is not here."""
    describe: Callable[[int, Options], PublishedStep[Outcome | Adaptation]]
    store: Store
    may_withhold: bool = True
    """Whether the protocol keeps some steps' batches to itself."""
    caveats: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By depth: what no step's audit checks."""
    gaps: Callable[[Report], Sequence[str]] = lambda _: ()
    """What one step's audit was excused from, though the range's reader would take it as checked."""
    remark: Callable[[Report], str] = lambda _: ""
    """What to note beside a step that passed."""
    introduce: Callable[[Report], Report] = lambda report: report
    """Adds to the range's report how its steps were chosen."""


def require_no_single_files(options: Options) -> None:
    """Refuse the flags that make sense for one step only."""
    if options.out or options.batch or options.given.keys() - {Role.REFERENCE}:
        raise InputError("--out, --batch, --head, --candidate and --master name one turn's files; give one epoch")


def audit_range(
    series: Series, options: Options, require: Sequence[str], progress: Progress, *, since_last: bool
) -> tuple[Report, int]:
    """The report, and the worst exit code of any step."""
    how = [*series.source_key, _options_key(options), list(require)]
    runs = series.store.folder("runs")
    seen_path = runs / f"{digest(how)}.json"
    run_path = runs / f"{digest([how, *series.range_key, since_last, __version__])}.json"
    seen = _load(seen_path) if since_last else {}
    state = _load(run_path)
    audited = set(seen.get("audited", ()))
    numbers = [number for number in series.numbers if number not in audited]
    entries = []
    saved_at = 0.0
    try:
        for place, number in enumerate(numbers, 1):
            if state.get(str(number), {}).get("exit_code") not in (0, 1):
                state[str(number)] = _audit_one(series, number, options, require, progress)
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    write_json(run_path, state)
                    saved_at = time.monotonic()
            entries.append(state[str(number)])
            progress.note(f"{series.noun.capitalize()} {number} ({place} of {len(numbers)}): {entries[-1]['verdict']}")
    except KeyboardInterrupt:
        write_json(run_path, state)
        raise
    undecided = seen.get("undecided", [])
    if since_last:
        settled = [entry for entry in entries if entry["exit_code"] != EXIT_NO_REPORT and not entry.get("retry")]
        done = [entry[series.number_name] for entry in settled]
        still = [entry[series.number_name] for entry in settled if entry["verdict"] == Verdict.INCONCLUSIVE]
        write_json(
            seen_path, seen | {"audited": sorted({*seen.get("audited", ()), *done}), "undecided": [*undecided, *still]}
        )
    run_path.unlink(missing_ok=True)
    codes = [entry["exit_code"] for entry in entries]
    if series.unreadable:
        codes.append(Verdict.INCONCLUSIVE.exit_code)
    return series.introduce(_report(series, entries, undecided, options.depth)), worst_exit_code(codes)


def _options_key(options: Options) -> str:
    """Part of the name under which stores keep what `--since-last` has seen, so its spelling must never change."""
    return (
        f"Options(depth={options.depth!r}, given={dict(options.given)!r}, batch=None, out=None, "
        f"sample={options.sample}, seed={options.seed}, overrides={dict(options.overrides)!r}, "
        f"settings=Settings(precision={options.settings.precision!r}, device='cpu', threads=None, max_memory=None, "
        "tiling=Tiling(tokens=512, vocabulary_rows=8192, gradient_values=4194304)))"
    ) + (f" updates={options.updates}" if options.updates else "")


def _load(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        state = json.loads(path.read_bytes())
        if isinstance(state, dict) and FORMAT.items() <= state.items():
            return state
    return dict(FORMAT)


def _audit_one(series: Series, number: int, options: Options, require: Sequence[str], progress: Progress) -> Entry:
    entry: Entry = {series.number_name: number}
    try:
        step = series.describe(number, options)
        report = finished(audit_step(step, options, progress), require)
    except ReplayError as error:
        return entry | {"verdict": NO_REPORT, "exit_code": EXIT_NO_REPORT, "note": redact(str(error))}
    undecided = [each for each in report.checks if each.undecided]
    faults = [each for each in report.checks if each.status == "fail"] or undecided
    has_doubts = any(each.status == "warn" or each.id in (*require, SOURCE_CHECK) for each in undecided)
    may_be_withheld = isinstance(step.evidence, Outcome) and bool(step.evidence.withheld_scope)
    is_withheld = may_be_withheld and report.verdict is Verdict.INCONCLUSIVE and not has_doubts
    gate = report.sections.get("gate") or {}
    return entry | {
        "verdict": WITHHELD if is_withheld else report.verdict.value,
        "exit_code": 0 if is_withheld else report.exit_code,
        "decision": gate.get("published_decision") or gate.get("decision"),
        "note": f"{faults[0].id}: {faults[0].detail}" if faults and not is_withheld else series.remark(report),
        "scope": report.scope,
        "winner_uid": gate.get("winner_uid"),
        "gaps": list(series.gaps(report)),
        "warnings": [each.detail for each in report.checks if each.status == "warn" and not each.undecided],
        # A side file that could not be read today may be readable tomorrow.
        "retry": report.verdict is Verdict.INCONCLUSIVE and any(each.id == SOURCE_CHECK for each in undecided),
    }


def _report(series: Series, entries: list[Entry], undecided: Sequence[int], depth: str) -> Report:
    noun = series.noun
    numbers = [entry[series.number_name] for entry in entries]
    checks = [
        Check(
            id=f"{noun}.{number}",
            status=_STATUSES.get(entry["verdict"], "skipped"),
            detail=WITHHELD if entry["verdict"] == WITHHELD else entry["note"] or entry["verdict"],
            undecided=entry["exit_code"] > 1,
        )
        for number, entry in zip(numbers, entries, strict=True)
    ]
    if series.unreadable:
        checks.append(conclude(SOURCE_CHECK, [Finding(Basis.UNREAD, reason) for reason in series.unreadable], ""))
    tally = Counter(entry["verdict"] for entry in entries)
    summary = ", ".join(f"{times:,} {verdict}" for verdict, times in tally.items())
    left_out = {
        f"no {noun} is published": series.absent,
        "inconclusive in an earlier run, and not tried again without a range that names them": undecided,
    }
    for number, entry in zip(numbers, entries, strict=True):
        for gap in entry.get("gaps", ()):
            left_out[gap] = [*left_out.get(gap, ()), number]
    apart = f"; withheld {noun}s are counted apart" if series.may_withhold else ""
    unaudited = [f"{series.number_name}s {join_truncated(each, 10)}: {why}" for why, each in left_out.items() if each]
    warnings = [
        f"{noun.capitalize()} {number}: {text}."
        for number, entry in zip(numbers, entries, strict=True)
        for text in entry.get("warnings", ())
    ]
    if len(warnings) > WARNINGS_SHOWN:
        warnings[WARNINGS_SHOWN:] = [f"--json has {count(len(warnings) - WARNINGS_SHOWN, 'more warning')}."]
    return Report(
        subject=f"{noun}s {numbers[0]} to {numbers[-1]}" if numbers else f"no new {noun}s",
        scope=f"{count(len(entries) - tally[WITHHELD], noun)} at depth {depth}{apart}",
        checks=tuple(checks),
        summary=(f"{summary}." if summary else f"No {noun} is new since the last run.", *warnings),
        not_checked=(*unaudited, *series.caveats.get(depth, ())),
        sections={f"{noun}s": entries, "counts": dict(tally)},
    )
