"""Questions shared between sandboxed workers. Each gold runs once, and so does each distinct prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from replay.engine.settings import Settings
from replay.errors import InputError
from replay.isolation import Worker, WorkerLostError, map_isolated
from replay.progress import Progress
from replay.sql.judge import Judge, Judged
from replay.sql.sandbox import Limits

GRACE_SECONDS = 1.0
"""A query stops itself at its limit. One that cannot, inside a single long function, is killed this much later."""


@dataclass(frozen=True)
class Pool:
    limits: Limits = Limits()
    workers: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.limits.seconds < 1e6 or self.limits.rows < 1 or (self.workers is not None and self.workers < 1):
            raise InputError("--timeout, --max-rows and --workers must each be more than 0")

    def map(self, task: Any, items: Sequence[Any]) -> list[Any]:
        return map_isolated(task, items, partial(Judge, self.limits), self.workers or Settings().cpu_threads)

    def allowance(self, queries: int = 1) -> float:
        return queries * self.limits.seconds + GRACE_SECONDS


@dataclass
class Work:
    """One gold and all that must be held against it. The results are filled in."""

    database: Path
    sql: str
    official: dict[str, Judged | None] = field(default_factory=dict)
    finer: dict[str, Judged | None] = field(default_factory=dict)
    gold: Judged = Judged("error")
    depends_on_order: bool = False


def lost(error: WorkerLostError) -> Judged:
    return Judged("timeout", "killed at the limit") if error.timed_out else Judged("limit", "the worker died")


def run_all(works: Sequence[Work], pool: Pool, progress: Progress) -> None:
    progress.start("Running SQL", len(works))
    pool.map(partial(_run, pool, progress), works)


def _run(pool: Pool, progress: Progress, worker: Worker, work: Work) -> None:
    def set_gold() -> Judged:
        try:
            return worker.call("set_gold", work.database, work.sql, seconds=pool.allowance())
        except WorkerLostError as error:
            worker.call("set_gold", work.database, "(", seconds=pool.allowance())  # Any gold that fails will do.
            return lost(error)

    work.gold = set_gold()
    is_sound = work.gold.status == "ok"
    for method, results, queries in (
        ("grade", work.official if is_sound else {}, 1),
        ("grade_as_finer", work.finer, 2),
    ):
        for sql in results:
            try:
                results[sql] = worker.call(method, sql, seconds=pool.allowance(queries))
            except WorkerLostError as error:
                results[sql] = lost(error)
                set_gold()
    try:
        limited = is_sound and "limit" in work.sql.lower()
        work.depends_on_order = limited and worker.call("depends_on_order", seconds=pool.allowance())
    except WorkerLostError:
        work.depends_on_order = False
    progress.advance(1)
