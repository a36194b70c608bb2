"""The service in each worker. It keeps one gold's rows, so that only verdicts cross back to the audit."""

from dataclasses import dataclass
from pathlib import Path

from replay.sql import finer, metrics
from replay.sql.metrics import Row
from replay.sql.sandbox import Limits, Ran, Sandbox


@dataclass(frozen=True)
class Judged:
    status: str
    detail: str = ""
    matches: bool = False
    soft_f1: float = 0.0
    only_as_sets: bool = False
    is_empty: bool = False
    vote_key: str | None = None


class Judge:
    def __init__(self, limits: Limits) -> None:
        self._sandbox, self._seconds = Sandbox(limits), limits.seconds
        self._sandbox.confine()
        self._database, self._sql, self._gold = Path(), "", Ran("error")
        self._finer_gold: set[Row] | None = None

    def set_gold(self, database: Path, sql: str) -> Judged:
        self._database, self._sql, self._finer_gold = database, sql, None
        self._gold = self._sandbox.run(database, sql, self._seconds)
        return Judged(self._gold.status, self._gold.detail, is_empty=not self._gold.rows)

    def depends_on_order(self) -> bool:
        """Whether the gold gives other rows when ties under a LIMIT fall another way."""
        variants = [(sql, "") for sql in metrics.tie_breakers(self._sql, len(self._gold.columns))]
        variants += [(self._sql, "reverse_unordered_selects = ON")] * metrics.has_inner_limit(self._sql)
        runs = (self._sandbox.run(self._database, sql, self._seconds / 3, pragma) for sql, pragma in variants)
        return any(ran.status == "ok" and ran.rows.keys() != self._gold.rows.keys() for ran in runs)

    def grade(self, sql: str) -> Judged:
        """The official limit covers both queries, so the prediction has what the gold left."""
        gold, is_gold = self._gold, sql.strip(" \n;") == self._sql.strip(" \n;") and ";" not in sql.strip()[:-1]
        ran = gold if is_gold else self._sandbox.run(self._database, sql, self._seconds - gold.seconds)
        if ran.status != "ok":
            return Judged(ran.status, ran.detail)
        matches = ran.rows.keys() == gold.rows.keys()
        f1 = metrics.soft_f1(list(ran.rows), list(gold.rows))
        return Judged("ok", "", matches, f1, matches and ran.rows != gold.rows, not ran.rows)

    def grade_as_finer(self, sql: str) -> Judged:
        if self._finer_gold is None:
            # A gold that fails or is interrupted is cached as an empty list.
            self._finer_gold = finer.value_set(
                self._sandbox.run_as_finer(self._database, self._sql, self._seconds)[1] or []
            )
        ran, records = self._sandbox.run_as_finer(self._database, sql, self._seconds)
        if records is None:
            return Judged(ran.status, ran.detail)
        return Judged("ok", matches=finer.value_set(records) == self._finer_gold, vote_key=finer.vote_key(records))

    def check_cached(self, database: Path, sql: str, cached: list[finer.Record]) -> tuple[str, str]:
        """A cache entry's state (fresh, stale, unstable, failed or slow) and the evidence."""
        ran, records = self._sandbox.run_as_finer(database, sql, self._seconds)
        if ran.status != "ok":
            return "slow" if ran.status in ("timeout", "limit") else "failed", ran.detail
        ours, theirs = finer.value_set(records or []), finer.value_set(cached)
        if ours == theirs:
            return "fresh", ""
        odd = min(ours ^ theirs, key=repr)
        evidence = f"{len(ours):,} distinct rows now and {len(theirs):,} cached; {repr(odd)[:60]} is in only one"
        is_cut = len(cached) == ran.rows.total() == finer.MAX_ROWS
        if is_cut or metrics.reads_the_clock(sql) or _rounded(ours) == _rounded(theirs):
            return "unstable", evidence
        if cached and len(cached) == ran.rows.total() and self._has_as_a_tie(database, sql, theirs):
            return "unstable", evidence
        if cached and "group_concat" in sql.lower() and _scrambled(ours) == _scrambled(theirs):
            return "unstable", evidence
        return "stale", evidence

    def _has_as_a_tie(self, database: Path, sql: str, cached: set[Row]) -> bool:
        """Whether another order of ties under a LIMIT could have given the cached rows."""
        if self.set_gold(database, sql).status != "ok" or not self.depends_on_order():
            return False
        unlimited = self._sandbox.run_as_finer(database, metrics.without_limit(sql), self._seconds)[1]
        return metrics.has_inner_limit(sql) or cached <= finer.value_set(unlimited or [])


def _rounded(rows: set[Row]) -> set[Row]:
    """SQLite's sums of floats differ in their last digits from version to version."""
    return {tuple(float(f"{cell:.10g}") if isinstance(cell, float) else cell for cell in row) for row in rows}


def _scrambled(rows: set[Row]) -> set[Row]:
    """group_concat joins in no fixed order."""
    return {tuple("".join(sorted(cell)) if isinstance(cell, str) else cell for cell in row) for row in rows}
