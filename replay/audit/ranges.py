"""Many turns in one run. Each finished turn is noted in the store, so the same command goes on where it stopped."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay.audit.options import Options
from replay.audit.reporting import finished
from replay.errors import InputError, NotFoundError, ReplayError
from replay.hashing import digest
from replay.progress import Progress
from replay.publishers.affine.publisher import TURNS, turn_link
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.audit import audit_turn
from replay.report import EXIT_NO_REPORT, Check, Report, Status, Verdict, worst_exit_code
from replay.store.files import write_json
from replay.version import __version__
from replay.wording import count, join_truncated, redact

FORMAT = {"format": "grpo-replay-runs", "version": 1}
MAX_UNLISTED = 5000
Entry = dict[str, Any]


def _load(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(state := json.loads(path.read_bytes()), dict) and FORMAT.items() <= state.items():
            return state
    return dict(FORMAT)


def _audit_one(source: Source, epoch: int, options: Options, require: Sequence[str], progress: Progress) -> Entry:
    try:
        report = finished(audit_turn(source.open(), epoch, options, progress), require)
    except ReplayError as error:
        return {"epoch": epoch, "verdict": "no report", "exit_code": EXIT_NO_REPORT, "note": redact(str(error))}
    faults = [each for each in report.checks if each.status == "fail"] or [c for c in report.checks if c.undecided]
    withheld = report.sections["withheld"] and report.verdict is Verdict.INCONCLUSIVE
    withheld = withheld and not any(c.undecided and (c.status == "warn" or c.id in require) for c in report.checks)
    return {
        "epoch": epoch,
        "verdict": "withheld" if withheld else report.verdict.value,
        "exit_code": 0 if withheld else report.exit_code,
        "decision": report.sections["gate"].get("published_decision") or report.sections["gate"]["decision"],
        "note": f"{faults[0].id}: {faults[0].detail}" if faults and not withheld else "",
        "scope": report.scope,
    }


def _epochs(source: Source, first: str, last: str, since_last: bool) -> tuple[list[int], list[int]]:
    """The turns in the range, and its epochs that have none. An epoch that the index leaves out is still tried."""
    publisher = source.open()
    listed = publisher.epochs()
    low = publisher.resolve(first) if first else min(listed, default=0)
    high = publisher.resolve(last or "latest")
    if low > high:
        raise InputError(f"{first}..{last}: the range runs backwards; write the earlier epoch first")
    epochs = {epoch for epoch in listed if low <= epoch <= high}
    unlisted = [] if since_last else [e for e in range(low, min(high, low + MAX_UNLISTED) + 1) if e not in epochs]
    for epoch in unlisted:
        try:
            publisher.site.read(turn_link(epoch))
        except NotFoundError:
            continue
        except InputError:
            pass
        epochs.add(epoch)
    if not epochs or (since_last and TURNS.link in publisher.unreadable):
        reason = publisher.unreadable.get(TURNS.link)
        raise NotFoundError(reason or f"no turn from {low} to {high} is published; check the range and --source")
    return sorted(epochs), [epoch for epoch in unlisted if epoch not in epochs]


def audit_range(
    source: Source,
    first: str,
    last: str,
    since_last: bool,
    options: Options,
    require: Sequence[str],
    progress: Progress,
) -> tuple[Report, int]:
    if options.out or options.batch or options.given.keys() - {"reference"}:
        raise InputError("--out, --batch, --head, --candidate and --master name one turn's files; give one epoch")
    epochs, absent = _epochs(source, first, last, since_last)
    site = source.open().site
    how = [
        site.origin,
        source.authority,
        repr(replace(options, settings=type(options.settings)(options.settings.precision))),
        list(require),
    ]
    runs = site.store.folder("runs")
    seen_path, run_path = (
        runs / f"{digest(how)}.json",
        runs / f"{digest([how, first, last, since_last, __version__])}.json",
    )
    seen, state = _load(seen_path), _load(run_path)
    if since_last:
        epochs = [epoch for epoch in epochs if epoch not in seen.get("audited", ())]
    entries = []
    for number, epoch in enumerate(epochs, 1):
        if state.get(str(epoch), {}).get("exit_code") not in (0, 1):
            state[str(epoch)] = _audit_one(source, epoch, options, require, progress)
            write_json(run_path, state)
        entries.append(state[str(epoch)])
        progress.note(f"Turn {epoch} ({number} of {len(epochs)}): {entries[-1]['verdict']}")
    undecided = seen.get("undecided", []) if since_last else []
    if since_last:
        done = [entry["epoch"] for entry in entries if entry["exit_code"] != EXIT_NO_REPORT]
        still = [*undecided, *(entry["epoch"] for entry in entries if entry["verdict"] == "inconclusive")]
        write_json(seen_path, seen | {"audited": sorted({*seen.get("audited", ()), *done}), "undecided": still})
    run_path.unlink(missing_ok=True)
    left_out = {"no turn is published": absent, "inconclusive in an earlier run, and not tried again": undecided}
    gaps = tuple(f"epochs {join_truncated(numbers, 10)}: {why}" for why, numbers in left_out.items() if numbers)
    return _report(entries, gaps, options.depth), worst_exit_code(entry["exit_code"] for entry in entries)


def _report(entries: list[Entry], gaps: tuple[str, ...], depth: str) -> Report:
    statuses: dict[str, Status] = {"mismatch": "fail", "exact": "pass", "consistent": "pass"}
    checks = [
        Check(
            f"turn.{entry['epoch']}",
            statuses.get(entry["verdict"], "skipped"),
            entry["note"] or entry["verdict"],
            entry["exit_code"] > 1,
        )
        for entry in entries
    ]
    tally = Counter(entry["verdict"] for entry in entries)
    summary = (
        ", ".join(f"{number:,} {verdict}" for verdict, number in tally.items()) or "No turn is new since the last run"
    )
    scope = f"{count(len(entries) - tally['withheld'], 'turn')} at depth {depth}; withheld turns are counted apart"
    subject = f"turns {entries[0]['epoch']} to {entries[-1]['epoch']}" if entries else "no new turns"
    return Report(subject, scope, tuple(checks), (f"{summary}.",), gaps, {"turns": entries, "counts": dict(tally)})
