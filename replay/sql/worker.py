"""What the audit can ask of a worker process, each of which has one sandbox."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from replay.sql import cached_rows, finer
from replay.sql.judge import Grade, Judge
from replay.sql.sandbox import Limits, Sandbox

_sandbox: Sandbox


class Grades(NamedTuple):
    """A gold's own grade, and those of the predictions by each rule, in the order asked."""

    gold: Grade
    official: list[Grade | None]
    finer: list[Grade]
    depends_on_order: bool


def start(limits: Limits) -> None:
    """Confine this process, and give it its sandbox."""
    global _sandbox
    _sandbox = Sandbox(limits)
    _sandbox.confine()


def grade(database: Path, gold_sql: str, official: Sequence[str], as_finer: Sequence[str], find_ties: bool) -> Grades:
    """Grade predictions against one gold."""
    judge = _judge(database, gold_sql)
    return Grades(
        gold=judge.grade_gold(),
        official=[judge.grade(sql) for sql in official],
        finer=[judge.grade_as_finer(sql) for sql in as_finer],
        depends_on_order=find_ties and judge.depends_on_order(),
    )


def check_cached(database: Path, sql: str, cached: Sequence[finer.Record]) -> tuple[str, str]:
    """A cache entry's state and the evidence."""
    return cached_rows.state_of(_sandbox, database, sql, cached)


@lru_cache(maxsize=1)
def _judge(database: Path, gold_sql: str) -> Judge:
    return Judge(_sandbox, database, gold_sql)
