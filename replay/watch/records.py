"""The files that a track's audits rest on: those that they read, and those that they looked for in vain."""

from contextlib import suppress
from dataclasses import dataclass

from replay import jsontext
from replay.errors import ReplayError
from replay.sources.site import Site
from replay.sources.traffic import Traffic
from replay.watch.protocol import RecordTerms, Watched
from replay.watch.state import Record, Status, Track
from replay.watch.survey import short_digest


@dataclass
class Records:
    """One track's, during one visit."""

    site: Site
    watched: Watched
    track: Track
    now: float
    newest_read: int = 0
    """The newest step whose own file has been read. An index alone could name any number."""
    newest_hoped: int = 0
    """The same, or one in an index that has not been found to lack its file."""

    def count_steps(self) -> None:
        """Call it once the track has this visit's new steps."""
        steps = self.track.steps
        self.newest_read = max((number for number, result in steps.items() if result.verdict), default=0)
        unread = (number for number, result in steps.items() if result.status is Status.QUEUED or result.trouble)
        self.newest_hoped = max(self.newest_read, max(unread, default=0))

    def terms(self, link: str) -> RecordTerms | None:
        return self.watched.record_terms(link)

    def promises(self, link: str, raw: bytes) -> list[str] | None:
        """Digests of what a file must go on saying, or None if it must not change at all."""
        terms = self.terms(link)
        if terms is None or not terms.may_be_rewritten(self.newest_hoped):
            return None
        return self.digests_of(link, raw)

    def digests_of(self, link: str, raw: bytes) -> list[str] | None:
        with suppress(ReplayError):
            return [short_digest(value) for value in self.watched.final_values(link, jsontext.parse(raw, link))]
        return None

    def remember(self, number: int, traffic: Traffic, *, is_settled: bool) -> None:
        """Note what one step's audit rests on. A known record keeps its hash, so that a comparison sees any edit."""
        records = self.track.records
        for link in self.read_in(traffic):
            if link not in records or records[link].sha256 is None:
                self._add_record(link, *traffic.read[link], number)
            self._add_reader(link, number)
        for link in traffic.absent - traffic.read.keys():
            terms = self.terms(link)
            is_own = terms is not None and terms.owner == number
            is_askable = link.startswith("/") and "?" not in link and link not in self.watched.listings
            if is_askable and (is_own or not is_settled):
                records.setdefault(link, Record(None, 0, [], int(self.now)))
                self._add_reader(link, number)

    def read_in(self, traffic: Traffic) -> list[str]:
        """The records among the files read. One behind a signed link cannot be asked for again."""
        return sorted(link for link in traffic.read.keys() - traffic.signed if self.terms(link))

    def _add_record(self, link: str, sha: str, size: int, reader: int) -> None:
        records, terms = self.track.records, self.terms(link)
        waiting = records[link].steps if link in records else []
        for number in set(waiting) - {reader}:
            self.track.steps[number].is_due = True
        # The audit may have read the store's copy, which says nothing of what the source holds now.
        sightings = [version.last_seen for version in self.site.versions(link) if version.sha256 == sha]
        records[link] = Record(sha, size, waiting, int(max(sightings, default=self.now if self.site.folder else 0)))
        if terms and terms.may_be_rewritten(self.newest_hoped):
            with suppress(ReplayError):
                records[link].promises = self.promises(link, self.site.store.read(sha))

    def _add_reader(self, link: str, number: int) -> None:
        if number not in self.track.records[link].steps:
            self.track.records[link].steps.append(number)

    def suspects(self, traffic: Traffic) -> set[str]:
        """The records that some other work found otherwise than we know them."""
        records = self.track.records
        known = traffic.read.keys() & records.keys()
        return {link for link in known if records[link].sha256 != traffic.read[link][0] or link in traffic.absent}
