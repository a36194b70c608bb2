"""Holding the files that audits rested on against the source, to see edits, deletions and late arrivals.

A long run has too many to ask for on every visit, so they take turns. docs/watch.md gives the schedule.
"""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from replay import jsontext
from replay.errors import NotFoundError, RefusedError, ReplayError, SourceError, UnansweredError
from replay.hashing import sha256
from replay.sources.site import Site
from replay.sources.traffic import Traffic
from replay.watch.differences import describe_edit
from replay.watch.protocol import RecordTerms, Watched
from replay.watch.state import Record, Status, Track
from replay.wording import moment, size

FILES_A_VISIT = 256
BYTES_A_VISIT = 8 * 2**20
"""Each queue's turn ends at whichever of the two comes first. A larger pinned file is only asked for its size."""
LONGEST_UNSEEN_SECONDS = 20 * 3600
"""Short of a day, so that a daily job compares every record that is not pinned."""
CONNECTIONS = 4


class Event(Enum):
    EDITED = auto()
    DELETED = auto()
    REWRITTEN = auto()
    """Within the time that the protocol allows for it."""
    ARRIVED = auto()
    RESTORED = auto()


@dataclass(frozen=True)
class Change:
    event: Event
    link: str
    steps: list[int]
    """Those whose audits read it, or looked for it."""
    owner: int | None
    text: str = ""


@dataclass
class Records:
    """One track's records, during one visit."""

    site: Site
    watched: Watched
    track: Track
    now: float
    newest: int
    faults: dict[str, str] = field(default_factory=dict)
    """Why each record could not be compared."""
    compared: set[str] = field(default_factory=set)

    def terms(self, link: str) -> RecordTerms | None:
        return self.watched.record_terms(link, self.newest)

    def remember(self, number: int, traffic: Traffic, *, is_settled: bool) -> None:
        """Note what one step's audit rests on. A known record keeps its hash, so that `compare` sees any edit."""
        records = self.track.records
        for link, (sha, length) in traffic.read.items():
            terms = self.terms(link)
            if terms and (link not in records or records[link].sha256 is None):
                waiting = records[link].steps if link in records else []
                for other in waiting:
                    self.track.steps[other].is_due |= other != number
                records[link] = Record(sha, length, waiting, int(self.now), terms.may_be_rewritten)
            if terms:
                self._add_reader(link, number)
        for link in traffic.absent - traffic.read.keys():
            terms = self.terms(link)
            is_own = terms is not None and terms.owner == number
            is_askable = link.startswith("/") and "?" not in link and link not in self.watched.listings
            if is_askable and (is_own or not is_settled):
                records.setdefault(link, Record(None, 0, [], int(self.now)))
                self._add_reader(link, number)

    def _add_reader(self, link: str, number: int) -> None:
        if number not in self.track.records[link].steps:
            self.track.records[link].steps.append(number)

    def suspects(self, traffic: Traffic) -> set[str]:
        """The records that some other work found otherwise than we know them."""
        known = {link: self.track.records[link] for link in traffic.read if link in self.track.records}
        return {
            link for link, record in known.items() if record.sha256 != traffic.read[link][0] or link in traffic.absent
        }

    def due(self, steps: Collection[int]) -> list[str]:
        """Those whose turn it is, and the own records of these steps."""
        main, awaited, rest = self._queues()
        if self.site.folder:
            return [*main, *awaited, *self._turn(rest)]
        overdue = self.now - LONGEST_UNSEEN_SECONDS
        records = self.track.records
        urgent = [
            link
            for link in (*main, *awaited)
            if records[link].compared_at < overdue or any(step in steps for step in records[link].steps)
        ]
        return list(dict.fromkeys([*urgent, *self._turn(main), *self._turn(awaited), *self._turn(rest)]))

    def main(self) -> list[str]:
        """Every record that is not pinned."""
        return self._queues()[0]

    def _queues(self) -> tuple[list[str], list[str], list[str]]:
        """The records that are not pinned, the files that a step waits for, and the rest. The longest unseen lead."""
        main: list[str] = []
        awaited: list[str] = []
        rest: list[str] = []
        for link, record in sorted(self.track.records.items(), key=lambda item: item[1].compared_at):
            if record.sha256 is None:
                is_awaited = any(self.track.steps[step].status is Status.AWAITED for step in record.steps)
                (awaited if is_awaited else rest).append(link)
            elif (terms := self.terms(link)) and not terms.is_pinned:
                main.append(link)
            else:
                rest.append(link)
        return main, awaited, rest

    def _turn(self, queue: list[str]) -> Iterator[str]:
        spent = 0
        for link in queue[:FILES_A_VISIT]:
            if spent >= BYTES_A_VISIT:
                return
            if not self._is_too_large(link):
                spent += self.track.records[link].size
            yield link

    def _is_too_large(self, link: str) -> bool:
        if self.track.records[link].size <= BYTES_A_VISIT:
            return False
        terms = self.terms(link)
        return terms is not None and terms.is_pinned

    def compare(self, links: Iterable[str], changes: list[Change]) -> None:
        """Each change is added to the list as it enters the track, so the caller has it even after an error."""
        links = list(links)
        workers = 1 if self.site.folder else CONNECTIONS
        pool = ThreadPoolExecutor(workers)
        try:
            for link, seems_same in zip(links, pool.map(self._seems_same, links), strict=True):
                try:
                    change = None if seems_same else self._look_closely(link)
                except UnansweredError as error:
                    self.faults[link] = str(error)
                    return
                except ReplayError as error:
                    self.faults[link] = str(error)
                    continue
                if change:
                    changes.append(change)
                self._note_compared(link)
        finally:
            pool.shutdown(cancel_futures=True)

    def _seems_same(self, link: str) -> bool:
        """One request, whose word is taken only if it shows no change."""
        record = self.track.records[link]
        is_there = record.sha256 is not None and not record.is_gone
        try:
            if not is_there:
                return not self._exists(link)
            if self._is_too_large(link):
                return self.site.size_of(link) in (record.size, None)
            return sha256(self.site.glance(link, jsontext.MAX_BATCH_BYTES)) == record.sha256
        except NotFoundError:
            return not is_there
        except UnansweredError:
            return False
        except ReplayError:
            return not is_there

    def _exists(self, link: str) -> bool:
        """A page that a server sends for every missing file has no size, and is no JSON."""
        terms = self.terms(link)
        try:
            if terms is None or terms.is_pinned:
                return self.site.size_of(link) is not None
            return bool(self.site.glance(link, jsontext.MAX_DOCUMENT_BYTES))
        except NotFoundError:
            return False

    def _note_compared(self, link: str) -> None:
        self.compared.add(link)
        record, terms = self.track.records.get(link), self.terms(link)
        if record is None:
            return
        record.compared_at = int(self.now)
        record.was_provisional = terms is not None and terms.may_be_rewritten
        is_awaited = any(self.track.steps[step].status is not Status.PASSED for step in record.steps)
        if record.sha256 is None and not is_awaited and (terms is None or terms.owner not in record.steps):
            del self.track.records[link]

    def _look_closely(self, link: str) -> Change | None:
        """Fetch it until we are sure of the bytes, which also puts them in the archive."""
        record, terms = self.track.records[link], self.terms(link)
        if terms is None or record.sha256 is None:
            if not self._exists(link):
                return None
            del self.track.records[link]
            return Change(Event.ARRIVED, link, record.steps, None)
        try:
            raw = self.site.fetch(link, jsontext.MAX_BATCH_BYTES)
        except NotFoundError as error:
            return self._absent(link, record, terms, error)
        if sha256(raw) == record.sha256:
            was_gone, record.is_gone = record.is_gone, False
            return Change(Event.RESTORED, link, record.steps, terms.owner) if was_gone else None
        return self._edited(link, record, terms, raw)

    def _absent(self, link: str, record: Record, terms: RecordTerms, error: NotFoundError) -> Change | None:
        if record.is_gone:
            return None
        is_refused = isinstance(error, RefusedError)
        # A pinned file's link may have been signed, and we ask without the signature.
        if terms.may_vanish or (is_refused and terms.is_pinned):
            del self.track.records[link]
            return None
        record.is_gone = True
        sha = str(record.sha256)
        kept = "; the archive keeps it" if self.site.store.has(sha) else ""
        fate = "is refused" if is_refused else "is gone"
        text = f"{link} {fate}. It was there at {moment(record.compared_at)}, as {sha[:12]}{kept}"
        return Change(Event.DELETED, link, record.steps, terms.owner, text)

    def _edited(self, link: str, record: Record, terms: RecordTerms, raw: bytes) -> Change | None:
        old_sha = str(record.sha256)
        what: str | None = f"it went from {size(record.size)} to {size(len(raw))}"
        is_allowed = record.was_provisional
        if not terms.is_pinned:
            with suppress(SourceError):
                old = self.site.store.read(old_sha)
                what = describe_edit(link, old, raw)
                is_allowed = is_allowed and not describe_edit(link, old, raw, terms.final_keys)
        was_gone = record.is_gone
        record.sha256 = sha256(raw)
        record.size = len(raw)
        record.is_gone = False
        if what is None:
            return Change(Event.RESTORED, link, record.steps, terms.owner) if was_gone else None
        text = f"{link} changed from {old_sha[:12]} to {record.sha256[:12]} after {moment(record.compared_at)}: {what}"
        return Change(Event.REWRITTEN if is_allowed else Event.EDITED, link, record.steps, terms.owner, text)
