"""FINER-SQL's reward and votes, with the quirks of its sandbox and of the pandas frame that its rows pass through."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from replay.sql.metrics import Row

MAX_ROWS = 10_000
LEAST_REASONING = 100
KEY_LENGTH = 200
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Atomic:
    """The bonus is e J + (1 - e) b J^g for an overlap J from 0 to 1, so its range does not depend on g."""

    e: float = 0.05
    b: float = 0.79

    @property
    def most(self) -> float:
        return self.e + (1 - self.e) * self.b


def extract(completion: str) -> tuple[str, bool]:
    """The SQL of a completion, and whether its format earns any reward."""
    ahead, _, rest = completion.partition("<think>")
    sql = completion.rpartition("</think>")[2].strip() if "</think>" in completion else ""
    reasoning, closed, _ = rest.partition("</think>")
    once = completion.count("<think>") == completion.count("</think>") == 1
    return sql, bool(once and closed and sql and not ahead.strip() and len(reasoning.strip()) > LEAST_REASONING)


def is_run(sql: str) -> bool:
    """The sandbox reports any other text as ok, without running it."""
    return sql.strip().lower().startswith(("select", "with", "explain"))


def as_records(columns: Sequence[str], rows: Sequence[Row]) -> list[Record]:
    """Rows as JSON objects: of two columns with one name the last survives, and blobs are decoded."""

    def cell(value: Any) -> Any:
        return value.decode() if isinstance(value, bytes) else None if value in (math.inf, -math.inf) else value

    return [dict(zip(columns, map(cell, row), strict=True)) for row in rows]


def value_set(records: Sequence[Record]) -> set[Row]:
    names = dict.fromkeys(name for record in records for name in record)
    columns = [[record.get(name) for record in records] for name in names]
    kinds = [set(map(type, column)) for column in columns]
    all_float = all(kind <= {int, float} for kind in kinds) and any(float in kind for kind in kinds)

    def cells(column: list[Any], kind: set[type]) -> list[Any]:
        is_float = all_float or (kind <= {int, float, type(None)} and kind != {int})
        return ["" if value is None or value != value else float(value) if is_float else value for value in column]

    return set(zip(*map(cells, columns, kinds), strict=True))


def reward_range(well_formed: bool, ran: bool, matches: bool, atomic: Atomic) -> tuple[float, float]:
    """With the memory reward off, as in both of the authors' training scripts."""
    if not well_formed:
        return 0.0, 0.0
    return (3.0, 3.0) if matches else (2.0, 2.0 + atomic.most) if ran else (1.0, 1.0)


def vote_key(records: Sequence[Record]) -> str:
    rows = {"|".join(sorted("" if value is None else str(value) for value in record.values())) for record in records}
    return ";".join(sorted(rows))[:KEY_LENGTH]


def _is_zero(key: str) -> bool:
    numbers = [float(piece) for piece in key.split(";") if re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)\s*", piece)]
    return bool(numbers) and not any(numbers)


def vote(ballots: Sequence[tuple[bool, str | None]], rule: str) -> int | None:
    """The winning candidate. A ballot is whether it was ok, and its key, or None if it has no row list."""
    groups: dict[str | None, list[int]] = {}
    for place, (is_ok, key) in enumerate(ballots):
        if is_ok:
            groups.setdefault(key, []).append(place)
    if rule == "majority":
        return max(groups.values(), key=len, default=[None])[0]
    listed = [key for key in groups if key is not None]
    keys = [key for key in listed if key and not _is_zero(key)] or listed
    return groups[max(keys, key=lambda key: (len(groups[key]), key))][0] if keys else None


def pass_at(k: int, correct: int, candidates: int) -> float:
    """The chance that k candidates drawn without replacement hold a correct one."""
    k = min(k, candidates)
    return 1 - math.comb(candidates - correct, k) / math.comb(candidates, k)
