"""One gold, and the grading of predictions against it.

This runs in a worker process. The gold's rows stay there, so that only small grades cross back to
the audit.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from replay.sql import finer, metrics, query_text
from replay.sql.differences import RowDifference, difference_of
from replay.sql.metrics import Row
from replay.sql.sandbox import QueryResult, Sandbox

MAX_ORDER_VARIANTS = 3
"""Two ways to break the outer ties, and one reversed scan. They share one time limit."""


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
    misses_by_rounding: bool = False
    """It has the gold's rows, apart from the last digits of a sum."""
    is_empty: bool = False
    vote_key: str | None = None
    """Only under FINER-SQL's rule, and only for a query that gave a row list."""
    difference: RowDifference | None = None
    """Only under BIRD's rule, and only for a query that gave other rows than the gold."""


class Judge:
    """Grades against one gold, which runs when it is first needed and at most once under each rule."""

    def __init__(self, sandbox: Sandbox, database: Path, gold_sql: str) -> None:
        self._sandbox = sandbox
        self._seconds = sandbox.limits.seconds
        self._database = database
        self._gold_sql = gold_sql

    def grade_gold(self) -> Grade:
        """How the gold itself ends."""
        return Grade(self._gold.status, self._gold.detail, is_empty=not self._gold.rows)

    def depends_on_order(self) -> bool:
        """Whether the gold gives other rows when ties under a LIMIT fall another way."""
        if self._gold.status != "ok":
            return False
        variants = [(sql, "") for sql in query_text.tie_breakers(self._gold_sql, len(self._gold.columns))]
        if query_text.has_inner_limit(self._gold_sql):
            variants.append((self._gold_sql, "reverse_unordered_selects = ON"))
        seconds = self._seconds / MAX_ORDER_VARIANTS
        for sql, pragma in variants:
            result = self._sandbox.run(self._database, sql, seconds, pragma=pragma)
            if result.status == "ok" and result.rows.keys() != self._gold.rows.keys():
                return True
        return False

    def grade(self, sql: str) -> Grade | None:
        """Grade a prediction by BIRD's rule: it must give the same set of rows. None if the gold fails."""
        gold = self._gold
        if gold.status != "ok":
            return None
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
            misses_by_rounding=not matches and self._is_the_same_sum(sql, result),
            is_empty=not result.rows,
            difference=None if matches else difference_of(result, gold),
        )

    def grade_as_finer(self, sql: str) -> Grade:
        """Grade a prediction by the rule of FINER-SQL's reward."""
        if not finer.would_run(sql):
            return Grade("ok")
        gold_rows = self._finer_gold
        result, records = self._sandbox.run_as_finer(self._database, sql)
        if result.status != "ok":
            return Grade(result.status, result.detail)
        return Grade("ok", matches=finer.value_set(records) == gold_rows, vote_key=finer.vote_key(records))

    @cached_property
    def _gold(self) -> QueryResult:
        return self._sandbox.run(self._database, self._gold_sql, self._seconds)

    @cached_property
    def _finer_gold(self) -> set[Row]:
        """FINER-SQL caches a gold that fails or is interrupted as an empty list."""
        _, records = self._sandbox.run_as_finer(self._database, self._gold_sql)
        return finer.value_set(records)

    def _is_the_gold(self, sql: str) -> bool:
        """A semicolon before the end could start a second statement, which is an error."""
        has_inner_semicolon = ";" in sql.strip()[:-1]
        return sql.strip(" \n;") == self._gold_sql.strip(" \n;") and not has_inner_semicolon

    def _is_the_same_sum(self, sql: str, result: QueryResult) -> bool:
        if len(result.rows) != len(self._gold.rows):
            return False
        has_sum = query_text.adds_up(sql) or query_text.adds_up(self._gold_sql)
        return has_sum and metrics.rounded(result.rows) == metrics.rounded(self._gold.rows)
