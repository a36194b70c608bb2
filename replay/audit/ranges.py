"""Many steps in one run. Each finished one is noted in the store, so the same command goes on where it stopped."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from replay.audit.audit import audit_step
from replay.audit.options import Options
from replay.audit.range_report import NO_REPORT, SOURCE_CHECK, WITHHELD, Earlier, Entry, range_report
from replay.audit.reporting import finished
from replay.audit.series import Series
from replay.audit.since_last import Memory, doubts_of, load_state
from replay.audit.step import Outcome, Role
from replay.errors import InputError, ReplayError
from replay.hashing import digest
from replay.progress import Progress
from replay.report import Report
from replay.store.files import write_json
from replay.trust import EXIT_NO_REPORT, Check, Verdict, worst_exit_code
from replay.version import __version__
from replay.wording import redact

SAVE_SECONDS = 5
"""Progress is saved after a step if this long has passed, since each save writes all of it."""


def require_no_single_files(options: Options) -> None:
    """Refuse the flags that make sense for one step only."""
    if options.out or options.batch or options.given.keys() - {Role.REFERENCE}:
        raise InputError("--out, --batch, --head, --candidate and --master name one turn's files; give one epoch")


def audit_range(
    series: Series, options: Options, require: Sequence[str], progress: Progress, *, since_last: bool
) -> tuple[Report, int]:
    """The report, and the worst exit code of any step.

    `since_last` audits the new steps, then tries the undecided ones again. One of those is reported, and counts
    towards the exit code, only if it is now decided or is held up by something new.
    """
    how = [*series.source_key, _options_key(options), list(require)]
    runs = series.store.folder("runs")
    run_path = runs / f"{digest([how, *series.range_key, since_last, __version__])}.json"
    memory = Memory(runs / f"{digest(how)}.json" if since_last else None)
    new = [number for number in series.numbers if number not in memory.audited]
    again = sorted(memory.undecided.intersection(series.numbers).difference(new))

    def audit(number: int) -> Entry | None:
        if number in again and _would_end_as_before(series, number, options, memory, progress):
            return None
        return _audit_one(series, number, options, require, progress)

    entries = _audit_each(series, [*new, *again], audit, memory, run_path, progress)
    earlier = Earlier(
        mismatched=sorted(memory.mismatched),
        undecided=[number for number in again if number not in entries],
        out_of_range=sorted(memory.undecided.difference(series.numbers)),
    )
    for number, entry in entries.items():
        # A step with no report stays as it was, so that an outage is never taken for known.
        if entry["verdict"] != NO_REPORT:
            memory.note(number, entry.get("doubts", {}), is_mismatch=entry["verdict"] == Verdict.MISMATCH)
    memory.save()
    run_path.unlink(missing_ok=True)
    codes = [entry["exit_code"] for entry in entries.values()]
    if series.unreadable:
        codes.append(Verdict.INCONCLUSIVE.exit_code)
    return series.introduce(range_report(series, entries, earlier, options.depth)), worst_exit_code(codes)


def _options_key(options: Options) -> str:
    """Part of the name under which stores keep what `--since-last` has seen, so its spelling must never change."""
    return (
        f"Options(depth={options.depth!r}, given={dict(options.given)!r}, batch=None, out=None, "
        f"sample={options.sample}, seed={options.seed}, overrides={dict(options.overrides)!r}, "
        f"settings=Settings(precision={options.settings.precision!r}, device='cpu', threads=None, max_memory=None, "
        "tiling=Tiling(tokens=512, vocabulary_rows=8192, gradient_values=4194304)))"
    ) + (f" updates={options.updates}" if options.updates else "")


def _audit_each(
    series: Series,
    numbers: Sequence[int],
    audit: Callable[[int], Entry | None],
    memory: Memory,
    run_path: Path,
    progress: Progress,
) -> dict[int, Entry]:
    """The entries that are news, in order of number."""
    state = load_state(run_path)
    entries = {}
    saved_at = 0.0
    try:
        for place, number in enumerate(numbers, 1):
            entry = state.get(str(number))
            if not entry or entry.get("exit_code") not in (0, 1):
                entry = state[str(number)] = audit(number)
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    write_json(run_path, state)
                    saved_at = time.monotonic()
            result = "still undecided"
            if entry and not memory.is_known(number, entry.get("doubts", {})):
                entries[number], result = entry, entry["verdict"]
            progress.note(f"{series.noun.capitalize()} {number} ({place} of {len(numbers)}): {result}")
    except KeyboardInterrupt:
        write_json(run_path, state)
        raise
    return dict(sorted(entries.items()))


def _would_end_as_before(series: Series, number: int, options: Options, memory: Memory, progress: Progress) -> bool:
    """A replay can take hours, so one that was undecided is repeated only if that can help."""
    if options.depth == "documents":
        return False
    shallow = replace(options, depth="documents", sample=None, updates=None)
    try:
        return memory.is_unchanged(number, audit_step(series.describe(number, shallow), shallow, progress).checks)
    except ReplayError:
        return False


def _audit_one(series: Series, number: int, options: Options, require: Sequence[str], progress: Progress) -> Entry:
    entry: Entry = {series.number_name: number}
    try:
        step = series.describe(number, options)
        report = finished(audit_step(step, options, progress), require)
    except ReplayError as error:
        return entry | {"verdict": NO_REPORT, "exit_code": EXIT_NO_REPORT, "note": redact(str(error))}
    undecided = [each for each in report.checks if each.undecided]
    has_doubts = any(each.status == "warn" or each.id in (*require, SOURCE_CHECK) for each in undecided)
    may_be_withheld = isinstance(step.evidence, Outcome) and bool(step.evidence.withheld_scope)
    is_withheld = may_be_withheld and report.verdict is Verdict.INCONCLUSIVE and not has_doubts
    faults = [] if is_withheld else [each for each in report.checks if each.status == "fail"] or undecided
    gate = report.sections.get("gate") or {}
    return entry | {
        "verdict": WITHHELD if is_withheld else report.verdict.value,
        "exit_code": 0 if is_withheld else report.exit_code,
        "decision": gate.get("published_decision") or gate.get("decision"),
        "z": gate.get("z"),
        **report.sections.get("miner", {}),
        "winner_uid": gate.get("winner_uid"),
        "check": faults[0].id if faults else None,
        "note": f"{faults[0].id}: {faults[0].detail}" if faults else series.remark(report),
        "scope": report.scope,
        "gaps": list(series.gaps(report)),
        "warnings": [each.detail for each in report.checks if each.status == "warn" and not each.undecided],
        "not_checked": list(report.not_checked),
        "doubts": doubts_of(_still_open(report, is_withheld=is_withheld)),
    }


def _still_open(report: Report, *, is_withheld: bool) -> Sequence[Check]:
    """The checks that a later run may decide. A withheld batch never comes, but its turn's gate may be mended."""
    if report.verdict is not Verdict.INCONCLUSIVE:
        return ()
    return [each for each in report.checks if not is_withheld or each.id.startswith("gate.")]
