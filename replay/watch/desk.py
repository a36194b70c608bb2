"""What the parts of one visit share, and the saving of it."""

import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay.audit.options import Options
from replay.engine.settings import Settings
from replay.errors import SourceError
from replay.progress import Progress
from replay.sources.site import Site
from replay.watch import state as stored
from replay.watch.announce import CommandError, announce
from replay.watch.log import Log
from replay.watch.protocol import Pages, Watched
from replay.watch.state import Result, State
from replay.watch.survey import OutageError, read_manifest

SAVE_SECONDS = 5.0
"""Each save writes the whole state, so quick audits share one. A kill loses no more work than this."""
FRONT_SECONDS = 60.0
"""How stale the index may get during a long visit."""


@dataclass(frozen=True)
class Orders:
    """What the user asked for, joined to the publishers and the pages."""

    folder: Path
    origin: str
    place: str
    """The source as a command names it, with no secret."""
    authority: str | None
    open_site: Callable[[], Site]
    """One that records what it fetches, and fetches past any cache."""
    manifests: Sequence[str]
    """Where a site may say what it runs."""
    protocols: Callable[[], Sequence[Watched]]
    """Oldest first, and new for each visit."""
    pages: Pages
    options: Options
    require: Sequence[str] = ()
    on_finding: str | None = None

    @property
    def step_flags(self) -> list[str]:
        """Those that decide what a step's audit finds."""
        flags = ["--depth", self.options.depth]
        if self.options.replays and self.options.settings.precision != Settings().precision:
            flags += ["--precision", self.options.settings.precision]
        return [*flags, *(word for check_id in self.require for word in ("--require", check_id))]

    def command(self, *words: str) -> str:
        """A line for the reader's shell, about this source."""
        pinned = ["--authority", self.authority] if self.authority else []
        return shlex.join([*words, "--source", self.place, *pinned])

    @property
    def watch_command(self) -> str:
        """The reader's own watch, in a folder of their own."""
        return self.command("replay", "watch", "--out", "my-watch", "--once", *self.step_flags)


@dataclass
class Desk:
    orders: Orders
    state: State
    log: Log
    progress: Progress
    deadline: float | None
    """On the monotonic clock, when to leave the rest of the steps for the next visit."""
    audited: dict[str, Result] = field(default_factory=dict)
    """By page, each step whose result is new."""
    rewritten: list[str] = field(default_factory=list)
    """The records that changed as the protocol allows."""
    compared: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    """What could not be read on this visit, by its link."""
    has_waited: bool = False
    """For the site's files to settle, and in vain."""
    unconfirmed: list[str] = field(default_factory=list)
    """Doubts that become findings if the next visit has them too."""
    command_error: str | None = None
    _saved_at: float = field(default_factory=time.monotonic)
    _front_at: float = field(default_factory=time.monotonic)

    @property
    def is_out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def open_site(self) -> Site:
        """A folder that is gone is an outage too."""
        try:
            return self.orders.open_site()
        except SourceError as error:
            raise OutageError(str(error)) from None

    def manifest_now(self) -> Any:
        """Raises OutageError if the site has gone down since the visit began."""
        return read_manifest(self.open_site(), self.orders.manifests)[1]

    def save_now_and_then(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save(with_front=time.monotonic() - self._front_at > FRONT_SECONDS)

    def save(self, *, with_front: bool = False) -> None:
        """A finding is on disk, and in the feed, before the command hears of it. So none is found and sent twice."""
        has_findings = bool(self.log.unwritten)
        self.write()
        if with_front or has_findings:
            self.orders.pages.write_front(self.state)
            self._front_at = time.monotonic()
        self._announce()
        self._saved_at = time.monotonic()

    def write(self) -> None:
        """The state, after the page of each finding in it."""
        for finding, report in self.log.unwritten:
            self.orders.pages.write_finding(self.state, finding, report)
        stored.save(self.orders.folder, self.state)
        self.log.unwritten.clear()

    def _announce(self) -> None:
        """In order. After one failure, the rest wait for the next visit too."""
        command = self.orders.on_finding
        for finding in self.state.findings:
            if command and finding.awaits_command and not self.command_error:
                try:
                    announce(command, self.state, finding)
                except CommandError as error:
                    self.command_error = str(error)
                    return
                finding.awaits_command = False
                stored.save(self.orders.folder, self.state)
