"""gt_rows_cache.pkl: the rows of each gold, which FINER-SQL's reward reads in place of running it."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.sql import plain_pickle
from replay.wording import brief

MAX_CACHE_BYTES = 2**30
"""The published cache is said to unpack to 76 MB."""

CacheKey = tuple[str, str, str]
"""The dataset, the database and the gold's exact text."""


@dataclass
class GoldCache:
    """A cache's entries, sound and not."""

    rows: dict[CacheKey, list[dict[str, Any]] | None] = field(default_factory=dict)
    """Each gold's rows, or None where the cache marks a timeout."""
    malformed: dict[Any, str] = field(default_factory=dict)
    """What is wrong with each other entry, by its key."""


def read_cache(raw: bytes, name: str) -> GoldCache:
    """Parse a cache, gzipped or not. Raises InputError unless it is plain data with a sound entry."""
    data = plain_pickle.load(jsontext.gunzip(raw, name, MAX_CACHE_BYTES), name)
    if not isinstance(data, dict) or not data:
        raise InputError(f"{name}: holds no dictionary of golds; give gt_rows_cache.pkl")
    # A pickle can name one list many times, at a few bytes each.
    lists = {id(value): value for value in data.values() if isinstance(value, list)}
    sound_lists = {identity for identity, value in lists.items() if _are_rows(value)}

    cache = GoldCache()
    for key, value in data.items():
        if not _is_key(key):
            cache.malformed[key] = (
                f"{name}: key {brief(repr(key))} is not (dataset, db_id, SQL); give gt_rows_cache.pkl"
            )
        elif isinstance(value, dict) and value.get("timeout") is True:
            cache.rows[key] = None
        elif id(value) in sound_lists:
            cache.rows[key] = value
        else:
            cache.malformed[key] = f"{name}: the entry for {brief(repr(key))} is neither rows nor a timeout; rebuild it"
    if not cache.rows:
        raise InputError(next(iter(cache.malformed.values())))
    return cache


def _is_key(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) == 3 and all(isinstance(part, str) for part in key)


def _are_rows(rows: list[Any]) -> bool:
    if not {dict}.issuperset(map(type, rows)):
        return False
    distinct_rows = dict(zip(map(id, rows), rows, strict=True)).values()
    cells = chain.from_iterable(map(dict.values, distinct_rows))
    return plain_pickle.SCALAR_TYPES.issuperset(map(type, cells))
