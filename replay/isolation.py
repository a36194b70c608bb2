"""Untrusted work in child processes, which can be killed when they overrun or crash without taking the audit down."""

import multiprocessing
import queue
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from replay.errors import ReplayError

T = TypeVar("T")
R = TypeVar("R")
START_SECONDS = 120


class WorkerLostError(Exception):
    """The process was killed for its time, or died."""

    def __init__(self, *, timed_out: bool) -> None:
        super().__init__("timed out" if timed_out else "the worker process died")
        self.timed_out = timed_out


def _serve(pipe: Connection, build: Callable[[], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    service = build()
    try:
        pipe.send(None)
        while True:
            method, arguments, seconds = pipe.recv()
            if hasattr(signal, "alarm"):  # Ends a stuck child even if its parent was killed.
                signal.alarm(int(seconds) + 5)
            result = getattr(service, method)(*arguments)
            if hasattr(signal, "alarm"):
                signal.alarm(0)
            pipe.send(result)
    except (EOFError, BrokenPipeError):
        return


class Worker:
    """An object built in a child process. After a loss, the next call starts a new one."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._child: tuple[Any, Connection] | None = None
        self._closed = False

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        pipe = self._pipe()
        try:
            pipe.send((method, arguments, seconds))
            if timed_out := not pipe.poll(seconds):
                self._kill()
            else:
                return pipe.recv()
        except (EOFError, OSError):
            timed_out = False
            self._kill()
        raise WorkerLostError(timed_out=timed_out)

    def _pipe(self) -> Connection:
        if self._closed:
            raise ReplayError("the audit was stopped")
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._build), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
            try:
                if not ours.poll(START_SECONDS):
                    raise EOFError
                ours.recv()
            except (EOFError, OSError):
                raise ReplayError("a worker process could not start; check the installation and free memory") from None
        return self._child[1]

    def _kill(self) -> None:
        child, self._child = self._child, None
        if child:
            child[0].kill()
            child[0].join()

    def close(self) -> None:
        self._closed = True
        self._kill()


def map_isolated(task: Callable[[Worker, T], R], items: Iterable[T], build: Callable[[], Any], workers: int) -> list[R]:
    """Run the task on each item, lending it one of the workers."""
    pool = [Worker(build) for _ in range(workers)]
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in pool:
        idle.put(worker)

    def run(item: T) -> R:
        worker = idle.get()
        try:
            return task(worker, item)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        try:
            return list(threads.map(run, items))
        finally:
            for worker in pool:
                worker.close()
