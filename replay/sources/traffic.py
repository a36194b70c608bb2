"""What a piece of work asked of its source, through however many `Site`s and threads it used.

A watch listens to each audit, so that it knows which files the result rests on, even if there is no report.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Traffic:
    read: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The hash and size of each file, by its name."""
    signed: set[str] = field(default_factory=set)
    """The names of those that were asked for with a query."""
    absent: set[str] = field(default_factory=set)
    """The links that the source said it does not have."""
    unanswered: list[str] = field(default_factory=list)
    """A message for each link that we gave up on."""


_listeners: list[Traffic] = []


@contextmanager
def listening() -> Iterator[Traffic]:
    """Collects the traffic of the whole process, for as long as the block lasts."""
    traffic = Traffic()
    _listeners.append(traffic)
    try:
        yield traffic
    finally:
        _listeners.remove(traffic)


def note_read(name: str, sha: str, size: int, *, is_signed: bool) -> None:
    for traffic in _listeners:
        traffic.read[name] = (sha, size)
        if is_signed:
            traffic.signed.add(name)


def note_absent(link: str) -> None:
    for traffic in _listeners:
        traffic.absent.add(link)


def note_unanswered(message: str) -> None:
    for traffic in _listeners:
        traffic.unanswered.append(message)
