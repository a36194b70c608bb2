"""What a publisher tells the audit of a range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from replay.audit.adaptation import Adaptation
from replay.audit.options import Options
from replay.audit.step import Outcome, PublishedStep
from replay.report import Report
from replay.store.store import Store


@dataclass(frozen=True)
class Series:
    """Some of a publisher's numbered steps."""

    noun: str
    """What the publisher calls a step, and next what it calls a step's number."""
    number_name: str
    source_key: Sequence[str | None]
    """The source's address, then whatever else `--since-last` must remember apart."""
    range_key: Sequence[str]
    numbers: Sequence[int]
    absent: Sequence[int]
    """Numbers in the range that have no step."""
    unreadable: Sequence[str]
    """Why each file that lists steps could not be read. It may list one that is not here."""
    describe: Callable[[int, Options], PublishedStep[Outcome | Adaptation]]
    store: Store
    oddities: Sequence[str] = ()
    """What to warn of about the source as a whole."""
    gaps: Callable[[Report], Sequence[str]] = lambda _: ()
    """What one step's audit was excused from, though the range's reader would take it as checked."""
    remark: Callable[[Report], str] = lambda _: ""
    """What to note beside a step that passed."""
    introduce: Callable[[Report], Report] = lambda report: report
    """Adds to the range's report how its steps were chosen."""
