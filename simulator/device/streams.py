"""Stand-ins for CUDA's streams and events. Work is done when it is asked for, so there is nothing to wait for."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from simulator.device.tensor import REPORTED


class Event:
    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def record(self, stream: "Stream | None" = None) -> None:
        pass

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class Stream:
    device = REPORTED
    _ids = itertools.count()

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.stream_id = next(self._ids)

    def synchronize(self) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True


DEFAULT_STREAM = Stream()


class _Current(threading.local):
    stream = DEFAULT_STREAM


_current = _Current()


def current_stream(device: Any = None) -> Stream:
    """Each thread has its own."""
    return _current.stream


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    before = _current.stream
    _current.stream = stream or before
    try:
        yield
    finally:
        _current.stream = before
