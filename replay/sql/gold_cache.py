"""`verify gold-cache`: the rows that FINER-SQL's reward compares with, against the golds run again.

The reward never runs a gold, so a wrong cache entry pays for wrong answers. Each entry that is
checked ends in one state:

- fresh: the gold gives the cached rows;
- unstable: it gives others, but the date, the order of rows or rounding can explain that;
- stale: it gives others, and nothing explains that;
- failed, slow: it does not finish here;
- failed as empty, slow as empty: it does not finish here, and is cached as no rows.
"""

import random
import secrets
import sqlite3
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from replay import jsontext
from replay.errors import InputError
from replay.findings import Findings, check
from replay.hashing import file_sha256, sha256
from replay.isolation import Worker, WorkerLostError
from replay.progress import Progress
from replay.report import Report
from replay.sql.cache_file import MAX_CACHE_BYTES, CacheKey, GoldCache, read_cache
from replay.sql.gold import find_database
from replay.sql.running import Pool, grade_of_lost_worker
from replay.trust import Basis, CannotRunError
from replay.wording import brief, count, join_truncated

SEED_BITS = 48
"""Few enough for the seed to survive a reader that takes JSON numbers as doubles."""
QUERIES_PER_ENTRY = 4
"""At most: the gold under each of the two rules, its order variants, and the gold with no LIMIT."""


@dataclass(frozen=True)
class CheckedEntry:
    """One cached gold and its state. The fields are the keys of a fault in the report."""

    dataset: str
    db_id: str
    sql: str
    state: str
    detail: str


def audit_cache(path: Path, root: Path, sample: int | None, seed: int | None, pool: Pool, progress: Progress) -> Report:
    """Run the cached golds whose databases are under `root`: all, or a random `sample` of them."""
    if sample is not None and sample < 1:
        raise InputError("--sample: give a number of golds from 1 up")
    raw = jsontext.read_file(path, MAX_CACHE_BYTES)
    cache = read_cache(raw, str(path))
    databases, absent = _find_databases(root, cache)

    runnable = []
    for key, rows in cache.items():
        _, db_id, _ = key
        if rows is not None and db_id in databases:
            runnable.append(key)
    if seed is None:
        seed = secrets.randbits(SEED_BITS)
    size = len(runnable) if sample is None else min(sample, len(runnable))
    chosen = sorted(random.Random(seed).sample(runnable, size))
    entries = _rerun(chosen, cache, databases, pool, progress)

    states = Counter(entry.state for entry in entries)
    tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    hashes = {str(path): sha256(raw)}
    for database in sorted({databases[entry.db_id] for entry in entries}):
        hashes[str(database)] = file_sha256(database)
    section = {
        "golds": len(cache),
        "checked": len(entries),
        "seed": seed if sample else None,
        "states": dict(states),
        "faults": [asdict(entry) for entry in entries if entry.state != "fresh"],
    }
    return Report(
        subject=str(path),
        scope=f"{len(entries):,} of {count(len(cache), 'cached gold')}, run again under FINER-SQL's rules",
        checks=(_check_rows(entries), _check_failed_golds(entries)),
        summary=(f"{tally}.",),
        not_checked=_not_checked(cache, root, absent, unsampled=len(runnable) - len(chosen)),
        sections={"cache": section, "inputs": hashes, "environment": {"sqlite": sqlite3.sqlite_version}},
    )


def _find_databases(root: Path, cache: GoldCache) -> tuple[dict[str, Path], list[str]]:
    """The file of each database that is under the root, and the ids of the others."""
    databases = {}
    absent = []
    for db_id in sorted({db_id for _, db_id, _ in cache}):
        path = find_database(root, db_id)
        if path is None:
            absent.append(db_id)
        else:
            databases[db_id] = path
    if not databases:
        raise InputError(f"{root}: has none of the cache's databases, such as {absent[0]}; check --databases")
    return databases, absent


def _rerun(
    keys: list[CacheKey], cache: GoldCache, databases: dict[str, Path], pool: Pool, progress: Progress
) -> list[CheckedEntry]:
    seconds = pool.kill_after(queries=QUERIES_PER_ENTRY)

    def check_entry(worker: Worker, key: CacheKey) -> CheckedEntry:
        dataset, db_id, sql = key
        rows = cache[key]
        try:
            state, detail = worker.call("check_cached", databases[db_id], sql, rows, seconds=seconds)
        except WorkerLostError as error:
            state = "slow"
            detail = grade_of_lost_worker(error).detail
        if state in ("failed", "slow") and not rows:
            state += " as empty"
        progress.advance(1)
        return CheckedEntry(dataset, db_id, sql, state, detail)

    progress.start("Running golds", len(keys))
    return pool.map(check_entry, keys)


def _not_checked(cache: GoldCache, root: Path, absent: list[str], *, unsampled: int) -> tuple[str, ...]:
    left_out = []
    if absent:
        left_out.append(f"golds on databases that are not under {root}: {join_truncated(absent)}")
    if unsampled:
        left_out.append(f"{count(unsampled, 'gold')} outside the sample")
    timeouts = sum(rows is None for rows in cache.values())
    if timeouts:
        left_out.append(
            f"{count(timeouts, 'gold')} that the cache marks as timed out, for which no answer earns a reward"
        )
    return tuple(left_out)


@check("cache.rows")
def _check_rows(found: Findings, entries: list[CheckedEntry]) -> str:
    for gold in _golds_in_state(entries, "stale"):
        found.note(Basis.RECORD, f"stale rows for {gold}")
    for gold in _golds_in_state(entries, "failed"):
        found.note(Basis.INFERENCE, f"rows are cached for a gold that fails here, {gold}")
    for gold in _golds_in_state(entries, "unstable"):
        found.note(Basis.ODDITY, f"rows that hang on the date, order or rounding differ for {gold}")
    for gold in _golds_in_state(entries, "slow"):
        found.note(Basis.ODDITY, f"too slow to check, {gold}")
    states = Counter(entry.state for entry in entries)
    if not (states["fresh"] or states["stale"] or states["failed as empty"]):
        raise CannotRunError("no cached entry could be confirmed; raise --timeout")
    return f"{count(states['fresh'], 'gold')} give their cached rows"


@check("cache.failed_golds")
def _check_failed_golds(found: Findings, entries: list[CheckedEntry]) -> str:
    for gold in _golds_in_state(entries, "failed as empty"):
        found.note(Basis.RECORD, f"a failing gold is cached as no rows, so any empty result earns full reward, {gold}")
    for gold in _golds_in_state(entries, "slow as empty"):
        found.note(Basis.ODDITY, f"a slow gold is cached as no rows, perhaps cut off, {gold}")
    return "no failing gold is cached as an empty list"


def _golds_in_state(entries: list[CheckedEntry], state: str) -> list[str]:
    """Each described for a message."""
    return [
        f"{entry.db_id}: {brief(entry.sql, limit=60)!r} ({entry.detail})" for entry in entries if entry.state == state
    ]
