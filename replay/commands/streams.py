"""stdout and stderr that outlive their reader, so that `| head` changes neither the exit code nor the files written."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from replay.errors import ReplayError

_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)
"""Windows says EINVAL."""


class _Forgiving:
    def __init__(self, stream: TextIO, *, carries_report: bool) -> None:
        self._stream = stream
        self._carries_report = carries_report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes once more as it exits, and would exit with 120 if that failed.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)
            if self._carries_report and error.errno not in _READER_GONE:
                raise ReplayError(f"stdout: {error.strerror}; send the report somewhere else") from error


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """What nobody reads is dropped. A report that is lost in another way, as to a full disk, raises ReplayError."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A stream that was closed before the program began is None.
    out: Any = _Forgiving(sys.stdout or io.StringIO(), carries_report=True)
    err: Any = _Forgiving(sys.stderr or io.StringIO(), carries_report=False)
    with redirect_stdout(out), redirect_stderr(err):
        yield
