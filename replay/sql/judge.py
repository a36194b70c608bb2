"""The service in each worker process: it runs a gold, and grades predictions against it.

The gold's rows stay in the worker, so that only small grades cross back to the audit. The audit
calls the public methods of `Judge` by name, through `Worker.call`.
"""

from dataclasses import dataclass
from pathlib import Path

from replay.sql import finer, metrics
from replay.sql.metrics import Row
from replay.sql.sandbox import OUT_OF_RESOURCES, Limits, QueryResult, Sandbox

MAX_ORDER_VARIANTS = 3
"""Two ways to break the outer ties, and one reversed scan. They share one time limit."""
STABLE_DIGITS = 10
"""SQLite's sums of floats differ in later digits from version to version."""
SHOWN_ROW_LENGTH = 60


@dataclass(frozen=True)
class Grade:
    """How a query ended, and how its rows compare with the gold's."""

    status: str
    """That of its `QueryResult`, or "absent" if there was nothing to run."""
    detail: str = ""
    matches: bool = False
    soft_f1: float = 0.0
    only_as_sets: bool = False
    """It has the gold's rows, but not each as often."""
    is_empty: bool = False
    vote_key: str | None = None
    """Only under FINER-SQL's rule, and only for a query that gave a row list."""


class Judge:
    """Grades against the latest gold that was set. Building one confines the whole process."""

    def __init__(self, limits: Limits) -> None:
        self._sandbox = Sandbox(limits)
        self._sandbox.confine()
        self._seconds = limits.seconds
        self._database = Path()
        self._gold_sql = ""
        self._gold = QueryResult("error")
        self._finer_gold: set[Row] | None = None

    def set_gold(self, database: Path, sql: str) -> Grade:
        """Run a gold and keep its rows for the calls that follow."""
        self._database = database
        self._gold_sql = sql
        self._finer_gold = None
        self._gold = self._sandbox.run(database, sql, self._seconds)
        return Grade(self._gold.status, self._gold.detail, is_empty=not self._gold.rows)

    def depends_on_order(self) -> bool:
        """Whether the gold gives other rows when ties under a LIMIT fall another way."""
        variants = [(sql, "") for sql in metrics.tie_breakers(self._gold_sql, len(self._gold.columns))]
        if metrics.has_inner_limit(self._gold_sql):
            variants.append((self._gold_sql, "reverse_unordered_selects = ON"))
        seconds = self._seconds / MAX_ORDER_VARIANTS
        for sql, pragma in variants:
            result = self._sandbox.run(self._database, sql, seconds, pragma=pragma)
            if result.status == "ok" and result.rows.keys() != self._gold.rows.keys():
                return True
        return False

    def grade(self, sql: str) -> Grade:
        """Grade a prediction by BIRD's rule: it must give the same set of rows as the gold."""
        gold = self._gold
        if self._is_the_gold(sql):
            result = gold
        else:
            # The official limit covers both queries, so the prediction has what the gold left.
            result = self._sandbox.run(self._database, sql, self._seconds - gold.seconds)
        if result.status != "ok":
            return Grade(result.status, result.detail)
        matches = result.rows.keys() == gold.rows.keys()
        return Grade(
            "ok",
            matches=matches,
            soft_f1=metrics.soft_f1(list(result.rows), list(gold.rows)),
            only_as_sets=matches and result.rows != gold.rows,
            is_empty=not result.rows,
        )

    def grade_as_finer(self, sql: str) -> Grade:
        """Grade a prediction by the rule of FINER-SQL's reward."""
        if self._finer_gold is None:
            _, gold_records = self._sandbox.run_as_finer(self._database, self._gold_sql, self._seconds)
            # FINER-SQL caches a gold that fails or is interrupted as an empty list.
            self._finer_gold = finer.value_set(gold_records or [])
        result, records = self._sandbox.run_as_finer(self._database, sql, self._seconds)
        if records is None:
            return Grade(result.status, result.detail)
        matches = finer.value_set(records) == self._finer_gold
        return Grade("ok", matches=matches, vote_key=finer.vote_key(records))

    def check_cached(self, database: Path, sql: str, cached: list[finer.Record]) -> tuple[str, str]:
        """A cache entry's state (fresh, stale, unstable, failed or slow) and the evidence.

        An entry is unstable if its rows differ in a way that an honest run could explain.
        """
        result, records = self._sandbox.run_as_finer(database, sql, self._seconds)
        if result.status in OUT_OF_RESOURCES:
            return "slow", result.detail
        if result.status != "ok":
            return "failed", result.detail
        our_rows = finer.value_set(records or [])
        cached_rows = finer.value_set(cached)
        if our_rows == cached_rows:
            return "fresh", ""

        odd_row = min(our_rows ^ cached_rows, key=repr)
        evidence = (
            f"{len(our_rows):,} distinct rows now and {len(cached_rows):,} cached; "
            f"{repr(odd_row)[:SHOWN_ROW_LENGTH]} is in only one"
        )
        same_length = len(cached) == result.rows.total()
        is_cut = same_length and len(cached) == finer.MAX_ROWS
        if is_cut or metrics.reads_the_clock(sql) or _rounded(our_rows) == _rounded(cached_rows):
            return "unstable", evidence
        if cached and same_length and self._ties_could_give(database, sql, cached_rows):
            return "unstable", evidence
        # group_concat joins in no fixed order.
        joins_text = "group_concat" in sql.lower()
        if cached and joins_text and _letters_sorted(our_rows) == _letters_sorted(cached_rows):
            return "unstable", evidence
        return "stale", evidence

    def _is_the_gold(self, sql: str) -> bool:
        """A semicolon before the end could start a second statement, which is an error."""
        has_inner_semicolon = ";" in sql.strip()[:-1]
        return sql.strip(" \n;") == self._gold_sql.strip(" \n;") and not has_inner_semicolon

    def _ties_could_give(self, database: Path, sql: str, cached_rows: set[Row]) -> bool:
        """Whether another order of ties under a LIMIT could have given the cached rows."""
        if self.set_gold(database, sql).status != "ok" or not self.depends_on_order():
            return False
        _, unlimited = self._sandbox.run_as_finer(database, metrics.without_limit(sql), self._seconds)
        return metrics.has_inner_limit(sql) or cached_rows <= finer.value_set(unlimited or [])


def _rounded(rows: set[Row]) -> set[Row]:
    """The rows with each float rounded to `STABLE_DIGITS`."""

    def rounded(cell: object) -> object:
        return float(f"{cell:.{STABLE_DIGITS}g}") if isinstance(cell, float) else cell

    return {tuple(map(rounded, row)) for row in rows}


def _letters_sorted(rows: set[Row]) -> set[Row]:
    """The rows with the characters of each text in order."""

    def letters_sorted(cell: object) -> object:
        return "".join(sorted(cell)) if isinstance(cell, str) else cell

    return {tuple(map(letters_sorted, row)) for row in rows}
