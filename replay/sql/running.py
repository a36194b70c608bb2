"""Questions shared between sandboxed workers.

The unit of work is one gold with every prediction made for it, by any system. So each gold runs
once, and so does each distinct prediction. A query that kills its worker costs only its own grade.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from replay.engine.settings import Settings
from replay.errors import InputError
from replay.isolation import Worker, WorkerLostError, map_isolated
from replay.progress import Progress
from replay.sql.judge import Grade, Judge
from replay.sql.sandbox import Limits

T = TypeVar("T")
R = TypeVar("R")

GRACE_SECONDS = 1.0
"""A query stops itself at its limit. One stuck in a single long function is killed this much later."""
MAX_SECONDS = 1e6
"""Far beyond any useful limit. It keeps infinity away from the timers."""

_FAILING_SQL = "("


@dataclass(frozen=True)
class Pool:
    """How many workers run SQL, and under which limits."""

    limits: Limits = Limits()
    workers: int | None = None
    """None for one on each physical core."""

    def __post_init__(self) -> None:
        has_time = 0 < self.limits.seconds < MAX_SECONDS
        has_workers = self.workers is None or self.workers >= 1
        if not has_time or not has_workers or self.limits.rows < 1:
            raise InputError("--timeout, --max-rows and --workers must each be more than 0")

    def map(self, task: Callable[[Worker, T], R], items: Sequence[T]) -> list[R]:
        """Run the task on each item, lending it a worker that serves a `Judge`."""
        workers = self.workers or Settings().cpu_threads
        return map_isolated(task, items, partial(Judge, self.limits), workers)

    def kill_after(self, *, queries: int) -> float:
        """The seconds to wait for a call that may run so many queries to their limit."""
        return queries * self.limits.seconds + GRACE_SECONDS


@dataclass(eq=False)
class GoldTask:
    """One gold and all the predictions to grade against it. `run_all` fills in the results."""

    database: Path
    sql: str
    official: dict[str, Grade | None] = field(default_factory=dict)
    """Each prediction's grade by BIRD's rule. They stay None if the gold fails."""
    finer: dict[str, Grade | None] = field(default_factory=dict)
    """Each prediction's grade by FINER-SQL's rule, which also grades against a failing gold."""
    gold: Grade = Grade("error")
    depends_on_order: bool = False


def grade_of_lost_worker(error: WorkerLostError) -> Grade:
    """The grade of a query whose worker was killed or died."""
    if error.timed_out:
        return Grade("timeout", "killed at the limit")
    return Grade("limit", "the worker died")


def run_all(tasks: Sequence[GoldTask], pool: Pool, progress: Progress) -> None:
    """Fill in the results of the tasks. One that is listed several times runs once."""

    def run(worker: Worker, task: GoldTask) -> None:
        _run_task(worker, task, pool)
        progress.advance(1)

    distinct = list(dict.fromkeys(tasks))
    progress.start("Running SQL", len(distinct))
    pool.map(run, distinct)


def _run_task(worker: Worker, task: GoldTask, pool: Pool) -> None:
    def grade(method: str, sql: str, *, queries: int) -> Grade:
        try:
            return worker.call(method, sql, seconds=pool.kill_after(queries=queries))
        except WorkerLostError as error:
            _set_gold(worker, task, pool)  # The new process knows no gold.
            return grade_of_lost_worker(error)

    task.gold = _set_gold(worker, task, pool)
    gold_runs = task.gold.status == "ok"
    if gold_runs:
        for sql in task.official:
            task.official[sql] = grade("grade", sql, queries=1)
    for sql in task.finer:
        # The first of these calls also runs the gold under FINER-SQL's settings.
        task.finer[sql] = grade("grade_as_finer", sql, queries=2)
    if gold_runs and "limit" in task.sql.lower():
        task.depends_on_order = _depends_on_order(worker, pool)


def _set_gold(worker: Worker, task: GoldTask, pool: Pool) -> Grade:
    seconds = pool.kill_after(queries=1)
    try:
        return worker.call("set_gold", task.database, task.sql, seconds=seconds)
    except WorkerLostError as error:
        # The new process still needs the database, and a gold that fails as this one did.
        worker.call("set_gold", task.database, _FAILING_SQL, seconds=seconds)
        return grade_of_lost_worker(error)


def _depends_on_order(worker: Worker, pool: Pool) -> bool:
    try:
        return worker.call("depends_on_order", seconds=pool.kill_after(queries=1))
    except WorkerLostError:
        return False
