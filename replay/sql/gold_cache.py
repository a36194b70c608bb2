"""`verify gold-cache`: the cached rows that FINER-SQL's reward compares with, against the golds run again."""

import random
import secrets
import sqlite3
from collections import Counter
from pathlib import Path

from replay import jsontext
from replay.errors import InputError
from replay.findings import CannotRunError, Findings, check
from replay.hashing import file_sha256, sha256
from replay.isolation import Worker, WorkerLostError
from replay.progress import Progress
from replay.report import Report
from replay.sql import cache_file as cache
from replay.sql.gold import find_database
from replay.sql.running import Pool, lost
from replay.wording import brief, count, join_truncated

Entry = dict[str, str]


def _named(entries: list[Entry], state: str) -> list[str]:
    return [
        f"{each['db_id']}: {brief(each['sql'], 60)!r} ({each['detail']})" for each in entries if each["state"] == state
    ]


@check("cache.rows")
def _rows(found: Findings, entries: list[Entry]) -> str:
    found.failures += [f"stale rows for {each}" for each in _named(entries, "stale")]
    found.doubts += [f"rows are cached for a gold that fails here, {each}" for each in _named(entries, "failed")]
    found.warnings += [
        f"rows that hang on the date, order or rounding differ for {e}" for e in _named(entries, "unstable")
    ]
    found.warnings += [f"too slow to check, {each}" for each in _named(entries, "slow")]
    if not found.failures and not any(each["state"] in ("fresh", "failed as empty") for each in entries):
        raise CannotRunError("no cached entry could be confirmed; raise --timeout")
    return f"{count(sum(each['state'] == 'fresh' for each in entries), 'gold')} give their cached rows"


@check("cache.failed_golds")
def _failed(found: Findings, entries: list[Entry]) -> str:
    pays = "so any empty result earns full reward"
    found.failures += [
        f"a failing gold is cached as no rows, {pays}, {each}" for each in _named(entries, "failed as empty")
    ]
    found.warnings += [
        f"a slow gold is cached as no rows, perhaps cut off, {each}" for each in _named(entries, "slow as empty")
    ]
    return "no failing gold is cached as an empty list"


def audit_cache(path: Path, root: Path, sample: int | None, seed: int | None, pool: Pool, progress: Progress) -> Report:
    if sample is not None and sample < 1:
        raise InputError("--sample: give a number of golds from 1 up")
    raw = jsontext.read_file(path, cache.MAX_BYTES)
    golds = cache.read_cache(raw, str(path))
    databases = {db_id: find_database(root, db_id) for db_id in {key[1] for key in golds}}
    if not any(databases.values()):
        raise InputError(f"{root}: has none of the cache's databases, such as {min(databases)}; check --databases")
    keys = [key for key, rows in golds.items() if rows is not None and databases[key[1]]]
    seed, available = secrets.randbits(48) if seed is None else seed, len(keys)
    keys = sorted(random.Random(seed).sample(keys, min(sample or available, available)))

    def rerun(worker: Worker, key: cache.Key) -> Entry:
        try:
            state, detail = worker.call(
                "check_cached", databases[key[1]], key[2], golds[key], seconds=pool.allowance(4)
            )
        except WorkerLostError as error:
            state, detail = "slow", lost(error).detail
        progress.advance(1)
        state += " as empty" if state in ("failed", "slow") and not golds[key] else ""
        return {"dataset": key[0], "db_id": key[1], "sql": key[2], "state": state, "detail": detail}

    progress.start("Running golds", len(keys))
    entries = pool.map(rerun, keys)
    states, absent = (
        Counter(each["state"] for each in entries),
        sorted(name for name, at in databases.items() if not at),
    )
    timeouts = sum(rows is None for rows in golds.values())
    skipped = {
        f"golds on databases that are not under {root}: {join_truncated(absent)}": absent,
        f"{count(available - len(keys), 'gold')} outside the sample": available - len(keys),
        f"{count(timeouts, 'gold')} that the cache marks as timed out, for which no answer earns a reward": timeouts,
    }
    used = {at for name, at in databases.items() if at and name in {key[1] for key in keys}}
    section = {"golds": len(golds), "checked": len(keys), "seed": seed if sample else None, "states": dict(states)}
    return Report(
        str(path),
        f"{len(keys):,} of {count(len(golds), 'cached gold')}, run again under FINER-SQL's rules",
        (_rows(entries), _failed(entries)),
        (", ".join(f"{number:,} {state}" for state, number in states.most_common()) + ".",),
        tuple(text for text, applies in skipped.items() if applies),
        {
            "cache": section | {"faults": [each for each in entries if each["state"] != "fresh"]},
            "inputs": {str(path): sha256(raw)} | {str(at): file_sha256(at) for at in sorted(used)},
            "environment": {"sqlite": sqlite3.sqlite_version},
        },
    )
