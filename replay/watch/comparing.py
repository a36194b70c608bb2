"""Holding records against the source, to see edits, deletions and late arrivals."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from replay import jsontext
from replay.errors import NotFoundError, RefusedError, ReplayError, SourceError, UnansweredError
from replay.hashing import sha256
from replay.watch.differences import describe_edit
from replay.watch.protocol import RecordTerms
from replay.watch.records import Records
from replay.watch.results import clean
from replay.watch.rota import is_too_large
from replay.watch.state import Record, Status
from replay.wording import moment, size

CONNECTIONS = 4
UNANSWERED_IN_A_ROW = 3
"""After this many, the server is taken to be down, and the rest wait for the next visit."""


class Event(Enum):
    EDITED = auto()
    DELETED = auto()
    REWRITTEN = auto()
    """As the protocol allows."""
    ARRIVED = auto()
    RESTORED = auto()
    """It says what it said, after an absence or in other bytes."""


@dataclass(frozen=True)
class Change:
    event: Event
    link: str
    steps: list[int]
    """Those whose audits read it, or looked for it."""
    owner: int | None = None
    text: str = ""
    last_seen: float = 0.0
    """When the source last served the file as we knew it, if it ever did."""
    is_pinned: bool = False


@dataclass
class Comparer:
    records: Records
    asked: set[str] = field(default_factory=set)
    """On this visit."""

    def compare(self, links: Sequence[str], changes: list[Change]) -> None:
        """Each change is added to the list as it enters the track, so the caller has it even after an error."""
        pool = ThreadPoolExecutor(CONNECTIONS)
        glances = map(self._seems_same, links) if self.records.site.folder else pool.map(self._seems_same, links)
        unanswered = 0
        try:
            for link, seems_same in zip(links, glances, strict=True):
                self.asked.add(link)
                try:
                    if not seems_same and (change := self._look_closely(link)):
                        changes.append(change)
                except ReplayError as error:
                    self.records.track.records[link].fault = clean(error)
                    unanswered += isinstance(error, UnansweredError)
                    if unanswered >= UNANSWERED_IN_A_ROW:
                        return
                else:
                    unanswered = 0
                    self._note_compared(link)
        finally:
            pool.shutdown(cancel_futures=True)

    def _seems_same(self, link: str) -> bool:
        """One request, whose word is taken only if it shows no change."""
        site, record = self.records.site, self.records.track.records[link]
        is_there = record.sha256 is not None and not record.is_gone
        try:
            if not is_there:
                return not self._exists(link)
            if is_too_large(self.records, link):
                return site.size_of(link) in (record.size, None)
            return sha256(site.glance(link, jsontext.MAX_BATCH_BYTES)) == record.sha256
        except UnansweredError:
            return False
        except ReplayError:
            return not is_there

    def _exists(self, link: str) -> bool:
        """A page that a server sends for every missing file has no size, and is no JSON."""
        site, terms = self.records.site, self.records.terms(link)
        try:
            if terms is None or terms.is_pinned:
                return site.size_of(link) is not None
            return bool(site.glance(link, jsontext.MAX_DOCUMENT_BYTES))
        except NotFoundError:
            return False

    def _note_compared(self, link: str) -> None:
        track, terms = self.records.track, self.records.terms(link)
        record = track.records.get(link)
        if record is None:
            return
        record.compared_at = int(self.records.now)
        record.fault = ""
        if terms is None or not terms.may_be_rewritten(self.records.newest_hoped):
            record.promises = None
        is_own = terms is not None and terms.owner in record.steps
        if (
            record.sha256 is None
            and not is_own
            and all(track.steps[each].status is Status.PASSED for each in record.steps)
        ):
            del track.records[link]

    def _look_closely(self, link: str) -> Change | None:
        """Fetch it until we are sure of the bytes, which also puts them in the archive."""
        known = self.records.track.records
        record, terms = known[link], self.records.terms(link)
        if terms is None or record.sha256 is None:
            return Change(Event.ARRIVED, link, known.pop(link).steps) if self._exists(link) else None
        try:
            raw = self.records.site.fetch(link, jsontext.MAX_BATCH_BYTES)
        except NotFoundError as error:
            return self._absent(link, record, terms, error)
        was_gone, record.is_gone = record.is_gone, False
        if sha256(raw) != record.sha256:
            return self._edited(link, record, terms, raw) or Change(Event.RESTORED, link, record.steps)
        return Change(Event.RESTORED, link, record.steps) if was_gone else None

    def _absent(self, link: str, record: Record, terms: RecordTerms, error: NotFoundError) -> Change | None:
        if terms.may_vanish(self.records.newest_read):
            del self.records.track.records[link]
            return None
        # The steps that would make it old enough have yet to show their files, so the next visit decides.
        if record.is_gone or terms.may_vanish(self.records.newest_hoped):
            return None
        if isinstance(error, RefusedError):
            raise SourceError(f"{link}: refused, though it was served before; it may have been deleted")
        record.is_gone = True
        sha = str(record.sha256)
        kept = "; the archive keeps it" if self.records.site.store.has(sha) else ""
        when = f" at {moment(record.compared_at)}" if record.compared_at else ""
        text = f"{link} is gone. It was {sha[:12]}{when}{kept}"
        return Change(Event.DELETED, link, record.steps, terms.owner, text, record.compared_at, terms.is_pinned)

    def _edited(self, link: str, record: Record, terms: RecordTerms, raw: bytes) -> Change | None:
        old_sha = str(record.sha256)
        what: str | None = f"it went from {size(record.size)} to {size(len(raw))}"
        if not terms.is_pinned:
            with suppress(SourceError):
                what = describe_edit(link, self.records.site.store.read(old_sha), raw)
        event = Event.REWRITTEN if self._is_allowed(link, record, raw) else Event.EDITED
        record.sha256 = sha256(raw)
        record.size = len(raw)
        record.promises = self.records.promises(link, raw)
        when = f", after {moment(record.compared_at)}" if record.compared_at else ""
        text = f"{link}: {what} (from {old_sha[:12]} to {record.sha256[:12]}{when})"
        return (
            Change(event, link, record.steps, terms.owner, text, record.compared_at, terms.is_pinned) if what else None
        )

    def _is_allowed(self, link: str, record: Record, raw: bytes) -> bool:
        """The evidence of a mismatch may not be rewritten in silence, however new it is."""
        if record.promises is None or any(self.records.track.steps[n].status is Status.MISMATCH for n in record.steps):
            return False
        kept = self.records.digests_of(link, raw)
        return kept is not None and set(record.promises) <= set(kept)
