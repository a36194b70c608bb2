"""Threads that share out tiles. Each computes single-threaded, since CPU kernels change their sums otherwise.

Tasks start in the order given, and one only ever waits for an earlier one, so they cannot deadlock.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class _AbandonedError(Exception):
    """Another task failed, so what this one waits for will never come."""


class Workers:
    def __init__(self, threads: int, prepare: Callable[[], None] | None = None) -> None:
        self.threads = threads
        self.changed = threading.Condition()
        self._pool = ThreadPoolExecutor(threads, initializer=prepare)
        self._failure: BaseException | None = None

    def close(self) -> None:
        self._fail(_AbandonedError())
        self._pool.shutdown(cancel_futures=True)

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        def guarded(item: T) -> R:
            try:
                if self._failure:
                    raise _AbandonedError
                return task(item)
            except BaseException as error:
                self._fail(error)
                raise

        try:
            return list(self._pool.map(guarded, items))
        except _AbandonedError:
            assert self._failure is not None
            raise self._failure from None

    def wait_for(self, ready: Callable[[], bool]) -> None:
        if not ready():
            with self.changed:
                self.changed.wait_for(lambda: self._failure is not None or ready())
            if self._failure:
                raise _AbandonedError

    def wake(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        with self.changed:
            self._failure = self._failure or error
            self.changed.notify_all()
