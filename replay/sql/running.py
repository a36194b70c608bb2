"""Questions shared between sandboxed workers.

The unit of work is one gold with every prediction made for it, by any system. So each gold runs
once, and so does each distinct prediction. If a query kills its worker, that gold's queries run
again one to a job, so that it costs only its own grade.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from replay.engine.settings import Settings
from replay.errors import InputError
from replay.isolation import Job, Lost, run_isolated
from replay.progress import Progress
from replay.sql import worker
from replay.sql.judge import Grade
from replay.sql.sandbox import GRACE_SECONDS, Limits

R = TypeVar("R")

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

    def job(self, work: Callable[[], R], *, queries: int) -> Job[R]:
        """A call to `worker` that may run so many queries to their limit."""
        return Job(work, min(queries * (self.limits.seconds + GRACE_SECONDS), MAX_SECONDS))

    def run(self, jobs: Sequence[Job[R]], label: str, progress: Progress) -> list[R | Lost]:
        """The result of each job, in order."""
        if jobs:
            progress.start(label, len(jobs))
        workers = self.workers or Settings().cpu_threads
        return run_isolated(jobs, workers, partial(worker.start, self.limits), partial(progress.advance, 1))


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


@dataclass(frozen=True)
class _Part:
    """The share of a task that one job does."""

    task: GoldTask
    official: Sequence[str] = ()
    finer: Sequence[str] = ()
    find_ties: bool = False
    has_lost_gold: bool = False
    """The gold kills its worker, so one that only fails stands in for it."""

    def job(self, pool: Pool) -> Job[worker.Grades]:
        gold_sql = _FAILING_SQL if self.has_lost_gold else self.task.sql
        work = partial(worker.grade, self.task.database, gold_sql, self.official, self.finer, self.find_ties)
        gold_runs = 1 + bool(self.finer) + self.find_ties
        return pool.job(work, queries=gold_runs + len(self.official) + len(self.finer))

    def keep(self, grades: worker.Grades | Lost) -> None:
        """Put the grades of the predictions in the task."""
        if isinstance(grades, Lost):
            self.task.official |= dict.fromkeys(self.official, grade_of_lost(grades))
            self.task.finer |= dict.fromkeys(self.finer, grade_of_lost(grades))
            return
        self.task.official.update(zip(self.official, grades.official, strict=True))
        self.task.finer.update(zip(self.finer, grades.finer, strict=True))
        self.task.depends_on_order |= grades.depends_on_order


def grade_of_lost(lost: Lost) -> Grade:
    """The grade of a query whose worker was killed or died."""
    if lost.timed_out:
        return Grade("timeout", "killed at the limit")
    return Grade("limit", "the worker died")


def run_all(tasks: Sequence[GoldTask], pool: Pool, progress: Progress) -> None:
    """Fill in the results of the tasks. One that is listed several times runs once."""

    def run(parts: list[_Part], label: str) -> Iterator[tuple[_Part, worker.Grades | Lost]]:
        results = pool.run([part.job(pool) for part in parts], label, progress)
        return zip(parts, results, strict=True)

    wholes = [_Part(task, list(task.official), list(task.finer), _has_limit(task)) for task in dict.fromkeys(tasks)]
    golds_alone = []
    for part, grades in run(wholes, "Running SQL"):
        if isinstance(grades, Lost):
            golds_alone.append(_Part(part.task))
        else:
            part.task.gold = grades.gold
            part.keep(grades)

    queries_alone: list[_Part] = []
    for part, grades in run(golds_alone, "Running golds again"):
        part.task.gold = grade_of_lost(grades) if isinstance(grades, Lost) else grades.gold
        queries_alone += _one_to_a_job(part.task, has_lost_gold=isinstance(grades, Lost))
    for part, grades in run(queries_alone, "Running predictions again"):
        part.keep(grades)


def _one_to_a_job(task: GoldTask, *, has_lost_gold: bool) -> list[_Part]:
    parts = [_Part(task, finer=[sql], has_lost_gold=has_lost_gold) for sql in task.finer]
    if task.gold.status == "ok":
        parts += [_Part(task, official=[sql]) for sql in task.official]
        if _has_limit(task):
            parts.append(_Part(task, find_ties=True))
    return parts


def _has_limit(task: GoldTask) -> bool:
    return "limit" in task.sql.lower()
