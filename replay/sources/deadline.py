"""A deadline for a whole request.

A socket's timeout starts again with every byte, so a server that drips its headers would never meet it. Here each read
of the socket gets only the time that its request has left.
"""

import http.client
import io
import socket
import time
from contextvars import ContextVar
from functools import cache
from typing import Any

import requests
from requests.adapters import HTTPAdapter


class Deadline:
    """Some seconds from now. Content that arrives puts it off, but never to more than those seconds from then."""

    def __init__(self, seconds: float, slowest_rate: float) -> None:
        self._seconds = seconds
        self._slowest_rate = slowest_rate
        self.renew()

    def renew(self) -> None:
        """Give the whole time again."""
        self._end = time.monotonic() + self._seconds

    def credit(self, received_bytes: int) -> None:
        """Add the time that these bytes would take at the slowest rate."""
        self._end = min(self._end + received_bytes / self._slowest_rate, time.monotonic() + self._seconds)

    def seconds_left(self) -> float:
        """Raises TimeoutError if there are none."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left


_sending: ContextVar[Deadline] = ContextVar("the deadline of the request that this thread is sending")


class DeadlineAdapter(HTTPAdapter):
    """Sends requests whose replies are read against a deadline."""

    def send_by(self, deadline: Deadline, request: requests.PreparedRequest, **settings: Any) -> requests.Response:
        """The reply, once its headers are in. The deadline goes on to bind its body."""
        _sending.set(deadline)
        return self.send(request, timeout=deadline.seconds_left(), **settings)

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls)
        return pool


@cache
def _with_deadline(connection: type) -> type:
    return type(connection.__name__, (connection,), {"response_class": _Response})


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Reader(self.fp, sock, _sending.get()))


class _Reader(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, sock: socket.socket, deadline: Deadline) -> None:
        self._file = file.detach()
        self._socket = sock
        self._deadline = deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._deadline.seconds_left())
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()
