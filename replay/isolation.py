"""Untrusted work in pebble's child processes, so that an overrun or a crash costs one job.

pebble times a whole job, and only while the parent lives. So each child also keeps an alarm of its
own, which can time the steps of a job, and which ends a stuck child whose parent was killed.
"""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from pebble import ProcessExpired, ProcessPool

from replay.errors import ReplayError

R = TypeVar("R")

PARENT_DELAY_SECONDS = 1.0
"""The parent's time limit is this much longer than the child's, and matters where there are no alarms."""
POLL_SECONDS = 0.5

_HAS_ALARM = hasattr(signal, "setitimer")


@dataclass(frozen=True)
class Job(Generic[R]):
    """A call that can be pickled, and the time after which it is killed."""

    work: Callable[[], R]
    seconds: float


@dataclass(frozen=True)
class Lost:
    """In place of the result of a job whose process was killed for its time, or died."""

    timed_out: bool


def run_isolated(
    jobs: Sequence[Job[R]], workers: int, prepare: Callable[[], object], on_done: Callable[[], None]
) -> list[R | Lost]:
    """Each job's result, in order. `prepare` runs once in each child, outside any time limit."""
    results: list[R | Lost] = []
    while len(results) < len(jobs):
        done_before = len(results)
        # pebble gives up its pool if a child dies between two jobs, so the rest get a new one.
        with suppress(BrokenProcessPool), closing(_run_in_pool(jobs[done_before:], workers, prepare)) as finished:
            for result in finished:
                results.append(result)
                on_done()
        if len(results) == done_before:
            raise ReplayError("a worker process could not start; check the installation and free memory")
    return results


def kill_after(seconds: float) -> None:
    """In a child, give the job's next step this long. With 0, there is no limit."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    if not parent.is_alive():
        raise SystemExit
    if _HAS_ALARM:
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _run_in_pool(
    jobs: Sequence[Job[R]], workers: int, prepare: Callable[[], object]
) -> Generator[R | Lost, None, None]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPool(min(workers, len(jobs)), initializer=_start_child, initargs=[prepare], context=context)
    try:
        try:
            futures = [pool.schedule(_run_job, [job], timeout=job.seconds + PARENT_DELAY_SECONDS) for job in jobs]
        except (RuntimeError, OSError) as error:
            raise BrokenProcessPool from error
        for future in futures:
            yield _result(future, pool)
    finally:
        pool.stop()
        pool.join()


def _result(future: Future[R], pool: ProcessPool) -> R | Lost:
    while not wait([future], POLL_SECONDS).done:
        if not pool.active:
            raise BrokenProcessPool
    try:
        return future.result()
    except TimeoutError:
        return Lost(timed_out=True)
    except ProcessExpired as error:
        return Lost(timed_out=_HAS_ALARM and error.exitcode == -signal.SIGALRM)


def _start_child(prepare: Callable[[], object]) -> None:
    # pebble's own handler cannot run while SQLite or sympy is inside one long call.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    prepare()


def _run_job(job: Job[R]) -> R:
    kill_after(job.seconds)
    try:
        return job.work()
    finally:
        kill_after(0)
