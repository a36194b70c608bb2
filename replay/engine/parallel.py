"""Chunks of numpy work shared between threads, with results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

REUSED_BYTES = 2**23
"""A chunk's largest array is no larger than this, and all of its arrays take less than twice as much."""


@cache
def _reuse_freed_memory() -> None:
    """Stop glibc from handing each chunk's arrays back to the system, whose page faults cost more than the work.

    It keeps freed memory up to twice the largest block that was ever freed (M_MMAP_THRESHOLD in `man mallopt`).
    The block is never touched, so with any other allocator this costs nothing.
    """
    np.empty(REUSED_BYTES, np.uint8)


def ordered_map(task: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like Executor.map, but only a few results are ever waiting, so memory stays flat."""
    _reuse_freed_memory()
    items = iter(items)
    first = list(islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(task, chain(first, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[R]] = deque()
        for item in chain(first, items):
            waiting.append(pool.submit(task, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
