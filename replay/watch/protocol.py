"""What a watch asks of each protocol that a site may run, and of whatever writes its pages."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

from replay.archive.protocol import Archivable
from replay.audit.options import Options
from replay.audit.step import AnyEvidence, PublishedStep
from replay.progress import Progress
from replay.report import Report
from replay.watch.state import Finding, Outcome, State, Status

Listings = Mapping[str, Any]
"""The files that a site rewrites as it goes, by link. They are parsed, but not validated."""


@dataclass(frozen=True)
class RecordTerms:
    """What the protocol promises of one file that it writes once."""

    owner: int | None
    """The step that it belongs to, unless several share it."""
    is_pinned: bool = False
    """Another record gives the hash of its bytes. Such files are many and large, so they are looked at less often."""
    final_after: int | None = None
    """It may be rewritten until a step of this number is published."""
    expires_after: int | None = None
    """It may be taken down once a step of this number is published."""

    def may_be_rewritten(self, newest: int) -> bool:
        return self.final_after is not None and newest < self.final_after

    def may_vanish(self, newest: int) -> bool:
        return self.expires_after is not None and newest >= self.expires_after


@dataclass(frozen=True)
class Pace:
    """Whether the site is in the middle of a step, when its files may honestly disagree."""

    seconds_to_settle: float = 0.0
    """Until every file of a step that may just have closed should be on the site."""
    is_applying: bool = False
    """The publisher says that it is moving the head now."""


class Watched(Protocol):
    """One protocol on one site, for one visit. Steps go by number."""

    name: str
    """What it calls its steps, and next what it calls one."""
    noun: str
    listings: Sequence[str]
    """Apart from the manifest. While they stay the same, there is no new step."""
    restless_keys: Collection[str]
    """Top-level keys of those files that change all the time, and that no audit rests on. Times need not be listed."""
    late_checks: Collection[str]
    """The checks whose files are published after their step."""
    main_checks: Mapping[str, str]
    """By id, what each check shows that a reader would want counted."""
    caveats: Sequence[str]
    """What no audit of it checks."""

    def is_run_by(self, manifest: Any) -> bool:
        """Whether the manifest is of this protocol, in a version that we know."""

    def pace(self, manifest: Any) -> Pace: ...

    def rows(self, listings: Listings) -> Mapping[int, Mapping[str, Any]]:
        """What each listing says of each step. A step is audited again if one of its rows changes."""

    def steps(self, relisted: Collection[int]) -> tuple[Collection[int], Mapping[str, str]]:
        """Those to audit, and why each file that might list more could not be read.

        `relisted` have a new row, and so may have a file although nothing says that they do.
        """

    def record_terms(self, link: str) -> RecordTerms | None:
        """None for a file that is no record."""

    def final_values(self, link: str, content: Any) -> Sequence[Any]:
        """What a record must go on saying, even while it may be rewritten."""

    def label(self, number: int) -> str:
        """A step as the user would name it in a command. It is also a part of its page's name."""

    def describe(self, number: int, options: Options, progress: Progress) -> PublishedStep[AnyEvidence]: ...

    def outcome(self, report: Report) -> Outcome:
        """Who made a step, and how it fared."""

    def audit_ledger(self, progress: Progress) -> Report: ...

    def archive(self, finished: Set[int]) -> Archivable:
        """`finished` are the steps that an earlier visit saved."""


@dataclass(frozen=True)
class Page:
    """What a page says of the audit that it shows."""

    name: str
    """Its path in the folder, without a suffix."""
    audited_at: float
    command: str
    """The one that reproduces it."""
    status: Status | None = None


class Pages(Protocol):
    """The watch's folder, as readers see it."""

    def written(self) -> Set[str]:
        """The names of the reports that have both their page and their JSON."""

    def write_report(self, state: State, page: Page, report: Report) -> None: ...

    def write_finding(self, state: State, finding: Finding, report: Report | None) -> None:
        """The report is kept beside the finding, since a later audit replaces the step's own page."""

    def write_front(self, state: State) -> None:
        """The index, the list of steps and the feed."""

    def write_summary(self, report: Report) -> None:
        """The last visit's own report."""
