"""Progress with the time left, on stderr: a bar on a terminal, and a line now and then in a log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

from rich import progress as bars
from rich.console import Console

from replay.progress import Progress
from replay.rendering.outside_text import plain
from replay.wording import printable

LOG_SECONDS = 30.0


@contextmanager
def working(text: str) -> Iterator[None]:
    """Show work that cannot count its progress: a spinner on a terminal, and one line in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(plain(text), soft_wrap=True)
        yield
        return
    with console.status(plain(text)):
        yield


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", visible=False, left="")
        self._lock = threading.Lock()
        self._label, self._total, self._done = "", 1.0, 0.0
        self._began = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def start(self, label: str, total: float) -> None:
        self._label, self._total, self._done, self._began = printable(label), max(total, 1.0), 0.0, time.monotonic()
        self._bar.reset(self._task, description=self._label, total=self._total, visible=True, left="")
        self._bar.start()

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            now, share = time.monotonic(), min(1.0, self._done / self._total)
            if share <= 0:
                return
            left = f"{timedelta(seconds=round((now - self._began) * (1 - share) / share))} left"
            self._bar.update(self._task, completed=self._done, left=left)
            if self._bar.disable and now - max(self._logged, self._began) > LOG_SECONDS:
                self._logged = now
                self.note(f"{self._label}: {share:.0%}, {left}")

    def note(self, text: str) -> None:
        self._console.print(plain(text), soft_wrap=True)
