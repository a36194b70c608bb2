"""`verify gold-cache`: the rows that FINER-SQL's reward compares with, against the golds run again.

The reward never runs a gold, so a wrong cache entry pays for wrong answers. Each entry that is
checked ends in one state:

- fresh: the gold gives the cached rows;
- unstable: it gives others, but the date, the order of rows or rounding can explain that;
- stale: it gives others, and nothing explains that;
- unsupported: it fails or gives others here, but might not on another SQLite or outside our sandbox;
- failed, slow: it does not finish here;
- unsupported as empty, failed as empty, slow as empty: the same, and it is cached as no rows.
"""

import random
import secrets
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from replay import jsontext
from replay.errors import InputError
from replay.findings import Findings, check
from replay.hashing import file_sha256, sha256
from replay.isolation import Lost
from replay.progress import Progress
from replay.report import Report
from replay.sql import versions, worker
from replay.sql.cache_file import MAX_CACHE_BYTES, CacheKey, GoldCache, read_cache
from replay.sql.databases import DatabaseFolders
from replay.sql.running import Pool, grade_of_lost
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, join_truncated

SEED_BITS = 48
"""Few enough for the seed to survive a reader that takes JSON numbers as doubles."""
QUERIES_PER_ENTRY = 4
"""At most: the gold under each of the two rules, its order variants, and the gold with no LIMIT."""

_UNFINISHED = ("failed", "unsupported", "slow")


@dataclass(frozen=True)
class CheckedEntry:
    """One cached gold and its state. The fields are the keys of a fault in the report."""

    dataset: str
    db_id: str
    sql: str
    state: str
    detail: str


@dataclass
class _Databases:
    """The databases that a cache names."""

    paths: dict[str, Path] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    """Why each of the rest cannot be used."""


def audit_cache(
    path: Path, roots: Sequence[Path], sample: int | None, seed: int | None, pool: Pool, progress: Progress
) -> Report:
    """Run the cached golds whose databases are under `roots`: all, or a random `sample` of them."""
    if sample is not None and sample < 1:
        raise InputError("--sample: give a number of golds from 1 up")
    raw = jsontext.read_file(path, MAX_CACHE_BYTES)
    cache = read_cache(raw, str(path))
    folders = DatabaseFolders(roots)
    databases = _find_databases(folders, cache)

    runnable = []
    for key, rows in cache.rows.items():
        _, db_id, _ = key
        if rows is not None and db_id in databases.paths:
            runnable.append(key)
    if seed is None:
        seed = secrets.randbits(SEED_BITS)
    size = len(runnable) if sample is None else min(sample, len(runnable))
    chosen = sorted(random.Random(seed).sample(runnable, size))
    entries = _rerun(chosen, cache, databases.paths, pool, progress)

    states = Counter(entry.state for entry in entries)
    tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    hashes = {str(path): sha256(raw)}
    for database in sorted({databases.paths[entry.db_id] for entry in entries}):
        hashes[str(database)] = file_sha256(database)
    golds = len(cache.rows) + len(cache.malformed)
    section = {
        "golds": golds,
        "checked": len(entries),
        "seed": seed if sample else None,
        "states": dict(states),
        "faults": [asdict(entry) for entry in entries if entry.state != "fresh"],
    }
    return Report(
        subject=str(path),
        scope=f"{len(entries):,} of {count(golds, 'cached gold')}, run again under FINER-SQL's rules",
        checks=(_check_rows(entries, cache, databases), _check_failed_golds(entries)),
        summary=(f"On {versions.OUR_NAME}: {tally or 'no gold was run'}.",),
        not_checked=_not_checked(cache, folders, databases.absent, unsampled=len(runnable) - len(chosen)),
        sections={"cache": section, "inputs": hashes, "environment": {"sqlite": sqlite3.sqlite_version}},
    )


def _find_databases(folders: DatabaseFolders, cache: GoldCache) -> _Databases:
    databases = _Databases()
    for db_id in sorted({db_id for _, db_id, _ in cache.rows}):
        try:
            path = folders.find(db_id)
        except InputError as error:
            databases.damaged.append(str(error))
            continue
        if path is None:
            databases.absent.append(db_id)
        else:
            databases.paths[db_id] = path
    if databases.paths:
        return databases
    if databases.damaged:
        raise InputError(databases.damaged[0])
    raise InputError(f"{folders}: has none of the cache's databases, such as {databases.absent[0]}; check --databases")


def _rerun(
    keys: list[CacheKey], cache: GoldCache, databases: dict[str, Path], pool: Pool, progress: Progress
) -> list[CheckedEntry]:
    jobs = []
    for key in keys:
        _, db_id, sql = key
        work = partial(worker.check_cached, databases[db_id], sql, cache.rows[key] or [])
        jobs.append(pool.job(work, queries=QUERIES_PER_ENTRY))

    entries = []
    for key, result in zip(keys, pool.run(jobs, "Running golds", progress), strict=True):
        state, detail = ("slow", grade_of_lost(result).detail) if isinstance(result, Lost) else result
        if state in _UNFINISHED and not cache.rows[key]:
            state += " as empty"
        entries.append(CheckedEntry(*key, state, detail))
    return entries


def _not_checked(cache: GoldCache, folders: DatabaseFolders, absent: list[str], *, unsampled: int) -> tuple[str, ...]:
    left_out = []
    if absent:
        left_out.append(f"golds on databases that are not under {folders}: {join_truncated(absent)}")
    if unsampled:
        left_out.append(f"{count(unsampled, 'gold')} outside the sample")
    timeouts = sum(rows is None for rows in cache.rows.values())
    if timeouts:
        left_out.append(
            f"{count(timeouts, 'gold')} that the cache marks as timed out, for which no answer earns a reward"
        )
    return tuple(left_out)


@check("cache.rows")
def _check_rows(found: Findings, entries: list[CheckedEntry], cache: GoldCache, databases: _Databases) -> str:
    found.note(Basis.UNREAD, *cache.malformed.values())
    found.note(Basis.COPY, *databases.damaged)
    _accuse(found, entries, "stale", "stale rows for")
    for gold in _golds_in_state(entries, "failed"):
        found.note(Basis.INFERENCE, f"rows are cached for a gold that fails here, {gold}")
    for gold in _golds_in_state(entries, "unsupported"):
        found.note(Basis.INFERENCE, f"rows are cached for a gold that {versions.OUR_NAME} cannot run here, {gold}")
    for gold in _golds_in_state(entries, "unstable"):
        found.note(Basis.ODDITY, f"rows that hang on the date, order or rounding differ for {gold}")
    for gold in _golds_in_state(entries, "slow"):
        found.note(Basis.ODDITY, f"too slow to check, {gold}")

    states = Counter(entry.state for entry in entries)
    if not states["fresh"] and not states["stale"]:
        remedy = "raise --timeout" if states["slow"] or states["slow as empty"] else "check --databases and --sample"
        raise CannotRunError(f"no cached entry could be confirmed; {remedy}")
    return f"the cached rows of {count(states['fresh'], 'gold')} came again"


@check("cache.failed_golds")
def _check_failed_golds(found: Findings, entries: list[CheckedEntry]) -> str:
    if all(entry.state == "slow" for entry in entries):
        raise nothing_to_check("no gold ran to its end")
    meaning = "a failing gold is cached as no rows, so any empty result earns full reward,"
    _accuse(found, entries, "failed as empty", meaning)
    for gold in _golds_in_state(entries, "unsupported as empty"):
        found.note(Basis.INFERENCE, f"no rows are cached for a gold that {versions.OUR_NAME} cannot run here, {gold}")
    for gold in _golds_in_state(entries, "slow as empty"):
        found.note(Basis.ODDITY, f"a slow gold is cached as no rows, perhaps cut off, {gold}")
    return f"of {count(len(entries), 'gold')}, none fails and is cached as no rows"


def _accuse(found: Findings, entries: list[CheckedEntry], state: str, meaning: str) -> None:
    """A database that fails golds which ran for the cache's author, and confirms none, may not be theirs."""
    failing = {entry.db_id for entry in entries if entry.state == "failed"}
    doubtful = failing - {entry.db_id for entry in entries if entry.state == "fresh"}
    for entry in entries:
        if entry.state != state:
            continue
        if entry.db_id in doubtful:
            found.note(Basis.INFERENCE, f"{meaning} {_described(entry)}, but the cache may be of another database")
        else:
            found.note(Basis.RECORD, f"{meaning} {_described(entry)}")


def _golds_in_state(entries: list[CheckedEntry], state: str) -> list[str]:
    return [_described(entry) for entry in entries if entry.state == state]


def _described(entry: CheckedEntry) -> str:
    return f"{entry.db_id}: {brief(entry.sql, limit=60)!r} ({entry.detail})"
