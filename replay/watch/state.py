"""All that a watch remembers. It lies in the watch's folder, and is as public as the pages: it holds no secret."""

import math
import uuid
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from replay.errors import InputError
from replay.store.files import write_bytes
from replay.wording import brief, moment, printable

FILE_NAME = "watch.json"
FORMAT = "grpo-replay-watch"
VERSION = 1
OWN_NAMES = ("index.html", "steps.html", "feed.xml", "report.json", "steps", "history", "findings")
"""What else a watch writes in its folder. Anything more there, such as a CNAME, is the user's."""


class Status(StrEnum):
    """Where the audit of a step, a ledger or an archive stands."""

    PASSED = "passed"
    MISMATCH = "mismatch"
    UNDECIDED = "undecided"
    """What was published is in doubt, is malformed, or could not be fetched."""
    AWAITED = "awaited"
    """A file that should follow is not published yet."""
    UNOBTAINABLE = "unobtainable"
    """Nothing is wrong with what there is, but the site does not offer the rest, and it was never archived."""
    WITHHELD = "withheld"
    """By the protocol's own rule."""
    QUEUED = "queued"


class Kind(StrEnum):
    """Of a finding."""

    MISMATCH = "mismatch"
    EDIT = "edit"
    DELETION = "deletion"
    UNDECIDED = "undecided"
    UNREADABLE = "unreadable"
    STOPPED = "stopped"
    OUTAGE = "outage"
    UNKNOWN_PROTOCOL = "unknown-protocol"
    PROTOCOL_CHANGE = "protocol-change"


class Outcome(Struct, omit_defaults=True, frozen=True):
    """What the publisher decided of a step."""

    decision: str | None = None
    uid: int | None = None
    z: float | None = None

    @classmethod
    def of(cls, decision: object, uid: object, z: object) -> "Outcome":
        """From a report's values, which may be the publisher's."""
        return cls(
            None if decision is None else printable(brief(decision, 20)),
            uid if type(uid) is int and abs(uid) < 2**63 else None,
            round(z, 4) if isinstance(z, int | float) and math.isfinite(z) else None,
        )


class Result(Struct, omit_defaults=True):
    """The last audit of one step, ledger or archive. Times are Unix seconds."""

    label: str = ""
    is_due: bool = True
    status: Status = Status.QUEUED
    verdict: str = ""
    """Empty until there is a report."""
    note: str = ""
    warnings: int = 0
    doubts: dict[str, str] = {}
    """If it is undecided in a way that deserves a finding, the status of each undecided check."""
    times_doubted: int = 0
    """In a row."""
    command: str = ""
    """The one that shows why it is unsettled."""
    trouble: str = ""
    """What kept the last attempt from finishing, if it may not keep the next."""
    depth: str = ""
    release: str = ""
    since: float = 0.0
    """When it came to this status."""
    tried_at: float = 0.0
    digest: str = ""
    """Of what the report found."""
    outcome: Outcome = Outcome()
    checked: list[str] = []
    unchecked: list[str] = []
    """The protocol's main checks that decided, and those that should have and could not."""
    is_archived: bool = False
    is_backlog: bool = False
    """It was already old when the watch began."""

    @property
    def counts_as(self) -> Status:
        """A pass does not count while another audit of the step is due."""
        if self.status is not Status.PASSED or not self.is_due:
            return self.status
        return Status.UNDECIDED if self.trouble else Status.QUEUED


class Record(Struct, array_like=True):
    """A file that an audit read, or looked for in vain. There are many, so each is stored as a list."""

    sha256: str | None
    """None if it has never been seen."""
    size: int
    steps: list[int]
    compared_at: int
    """When the source's copy was last held against this."""
    promises: list[str] | None = None
    """If the protocol then still allowed it to be rewritten, the digests of what it must go on saying."""
    is_gone: bool = False
    fault: str = ""
    """Why it could not be fetched when it was last asked for."""


class Track(Struct):
    """One protocol's part of the site."""

    noun: str
    main_checks: dict[str, str] = {}
    caveats: list[str] = []
    fingerprint: str = ""
    """Of the listings."""
    listings: list[str] = []
    """Those that the site has had."""
    rows: dict[int, dict[str, str]] = {}
    """For each step, the digest of its row in each listing."""
    archive: Result = msgspec.field(default_factory=Result)
    ledger: Result = msgspec.field(default_factory=Result)
    standing: dict[str, Any] | None = None
    """The ledger's section on the head's score and the pay."""
    steps: dict[int, Result] = {}
    records: dict[str, Record] = {}
    all_compared_at: float = 0.0
    """Every record that is not pinned has been held against the source since then."""


class Finding(Struct, omit_defaults=True):
    number: int
    kind: Kind
    found_at: float
    title: str
    details: list[str]
    command: str
    """The one that shows it."""
    subjects: list[str] = []
    """The pages of the steps or ledgers that it is about."""
    links: list[str] = []
    """The files that it is about or, for a mismatch, that it rests on."""
    causes: dict[str, list[str]] = {}
    """For a mismatch, the digests of each failed check's complaints. Otherwise, what still holds of each subject."""
    as_of: float | None = None
    """A time at which the store had the files as its audit read them."""
    awaits_command: bool = False
    """--on-finding has yet to take it."""
    is_new: bool = True
    """No visit has ended since it was found."""
    acknowledged_at: float | None = None
    resolved_at: float | None = None

    @property
    def is_open(self) -> bool:
        return self.acknowledged_at is None and self.resolved_at is None and self.kind is not Kind.PROTOCOL_CHANGE

    @property
    def archived_command(self) -> str | None:
        """The one that audits those files again, for whoever has the watch's store."""
        return None if self.as_of is None else f"{self.command} --as-of {moment(self.as_of)}"

    @property
    def page(self) -> str:
        return f"findings/{self.number}"


class _Header(Struct):
    format: str
    version: int


class State(_Header):
    id: str
    """Tells this watch's feed and findings from another's."""
    source: str
    started_at: float
    terms: list[str] = []
    """The flags that audits were made under, apart from the depth."""
    depth: str = ""
    command: str = ""
    """The one that reproduces the whole site."""
    protocol: str | None = None
    """The one that the site ran when it last ran one that we know."""
    visited_at: float = 0.0
    read_at: float = 0.0
    """The end of the last visit on which the site could be read."""
    findings: list[Finding] = []
    tracks: dict[str, Track] = {}

    @classmethod
    def new(cls, source: str, now: float) -> "State":
        return cls(FORMAT, VERSION, str(uuid.uuid4()), source, now)

    def guid(self, finding: Finding) -> str:
        """A name for a finding that no other has, in any watch."""
        return uuid.uuid5(uuid.NAMESPACE_OID, f"{self.id} {finding.number} {finding.found_at}").urn


def step_page(track: Track, result: Result) -> str:
    return f"steps/{track.noun}-{result.label}"


def is_step_page(page: str) -> bool:
    return page.startswith("steps/")


def step_title(track: Track, result: Result) -> str:
    return f"{track.noun.capitalize()} {result.label}"


def history_page(track: Track, part: str) -> str:
    """`part` is `ledger` or `archive`."""
    return f"history/{track.noun}-{part}"


def load(folder: Path) -> State | None:
    """None if no watch has begun there."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    raw = path.read_bytes()
    try:
        header = msgspec.json.decode(raw, type=_Header)
        if (header.format, header.version) != (FORMAT, VERSION):
            raise InputError(f"{path}: not a watch of format version {VERSION}; upgrade grpo-replay, or change --out")
        return msgspec.json.decode(raw, type=State)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: damaged ({error}); restore it from a copy, or give --out a new folder") from None


def save(folder: Path, state: State) -> None:
    write_bytes(folder / FILE_NAME, msgspec.json.encode(state) + b"\n")
