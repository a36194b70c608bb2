"""Affine's site: where it keeps each file, and whose key signs for it.

A turn, a reveal or a closed round is written once. The manifest and the indexes are rolling: they
are rewritten as the run goes on, and old rows drop out, so the store's earlier copies fill in.
Only the chain from the manifest to the current head is signed.
"""

from bisect import bisect_left
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from replay.document import Document
from replay.errors import InputError, MissingFieldError, NotFoundError, ReplayError, SourceError
from replay.hashing import digest, is_sha256, sha256
from replay.publishers.affine import copies, real_run
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn.record import Turn, parse_epoch
from replay.publishers.source import LIVE_SITE, LORA_SCHEMA
from replay.sources import exported
from replay.sources.site import Fetched, Site
from replay.store.store import DamagedObjectError
from replay.wording import brief

MANIFEST = "/mining.json"
CURRENT_ROUND = "/gate/heldout/current.json"
MAX_UNLISTED_TRIED = 16
"""Our limit on requests for the latest turn, among epochs that its index leaves out."""


@dataclass(frozen=True)
class Index:
    """A file that is rewritten as the run goes on, and holds a list of rows."""

    kind: str
    """The name of its schema."""
    link: str
    rows: str
    """The field that holds the list."""
    key: str = "epoch"
    """The field that tells one row from another."""


TURNS = Index("turns-index", "/k1/turns/index.json", "turns")
GATE_INDEX = Index("gate-index", "/gate/index.json", "entries")
LEDGER = Index("ledger", "/gate.json", "entries")
REVEALS = Index("reveal-index", "/gate/reveal/index.json", "reveals")
ROUNDS = Index("rounds-index", "/gate/heldout/index.json", "rounds", "round_id")
K1 = Index("k1", "/k1.json", "turns", "epoch_index")
INDEXES = (TURNS, GATE_INDEX, LEDGER, REVEALS, ROUNDS, K1)
_SUMMARY_KINDS = ("manifest", *(index.kind for index in INDEXES))
WINNING_WORDS: dict[Index, dict[str, tuple[str, ...]]] = {
    K1: {"verdict": ("green", "timeout-promote")},
    LEDGER: {"decision": ("green",), "verdict": ("promoted",), "applied": ("green", "timeout-promote")},
    GATE_INDEX: {"decision": ("green",)},
    TURNS: {"decision": ("green",)},
}
"""For each index, the fields and values by which a row says that its turn did not lose."""


def read_document(kind: str, fetched: Fetched) -> Document:
    """A file of this kind, salvaged, and marked as a record or a summary."""
    return replace(Document.salvaged(kind, fetched), is_summary=kind in _SUMMARY_KINDS)


def turn_link(epoch: int) -> str:
    """An epoch's turn: its batch, its recipe and what the step gave."""
    return f"/k1/turns/{epoch}/turn.json"


def reveal_link(epoch: int) -> str:
    """The gate's results for an epoch, published after the decision."""
    return f"/gate/reveal/{epoch}.json"


def round_link(round_id: str) -> str:
    """A closed round of held-out tasks."""
    return f"/gate/heldout/{round_id}.json"


def manifest_link(epoch: int) -> str:
    """Where a mirror may keep one epoch's manifest."""
    return f"/manifests/{epoch}.json"


def master_link(head_id: str) -> str:
    """The list of the files of a head's fp32 master."""
    return f"/k1/fp32-master/{head_id}.json"


class BrokenChainError(SourceError):
    """A signature or hash on the way from mining.json to the head does not hold."""


def parse_authority(text: str) -> str:
    """Raises InputError if it is no public key."""
    key = text.strip().lower().removeprefix("0x")
    # An Ed25519 public key has the same form as a SHA-256.
    if not is_sha256(key):
        raise InputError(f"--authority: {brief(text)!r} is not a public key; give its 64 hex digits")
    return key


class AffinePublisher:
    """Reads and validates one site's files. It caches the rolling ones, so open one for each audit."""

    def __init__(self, site: Site, authority: str | None = None) -> None:
        self.site = site
        self._is_default_source = site.origin == LIVE_SITE
        self._pinned_authority: str | None = None
        if authority is not None:
            self._pinned_authority = parse_authority(authority)
        elif self._is_default_source:
            self._pinned_authority = real_run.AUTHORITY
        self._rolling: dict[str, Document | None] = {}
        self._copies: dict[tuple[str, str], Document | None] = {}
        self._rows: dict[Index, list[Document]] = {}
        self._places: dict[tuple[Document, str], dict[object, list[int]]] = {}
        self._faults: list[dict[str, str]] = []
        self.unreadable = site.unreadable

    def afresh(self) -> "AffinePublisher":
        """The same publisher over HTTP, with every file to be fetched again."""
        return AffinePublisher(self.site.afresh(), self._pinned_authority)

    def forget_turn(self) -> None:
        """Get ready for another turn's audit. The rolling files stay read, since they grow with the run."""
        kept = {MANIFEST, *(index.link for index in INDEXES)}
        self._rolling = {link: file for link, file in self._rolling.items() if link in kept}
        self._faults = [file.faults for file in self._rolling.values() if file]
        self.site.inputs = {link: sha for link, sha in self.site.inputs.items() if link in kept}
        self.site.edits = {link: note for link, note in self.site.edits.items() if link in kept}

    @property
    def malformed_fields(self) -> list[str]:
        """Those of the files and rows that have been read."""
        return [message for faults in self._faults for message in faults.values()]

    def read(self, kind: str, link: str, *, rolling: bool = False) -> Document:
        """One file, salvaged. Raises InputError if it is not of its kind."""
        fetched = self.site.read(link, rolling=rolling)
        document = replace(read_document(kind, fetched), is_stale=rolling and self._was_merged(link, fetched))
        self._faults.append(document.faults)
        return document

    def _was_merged(self, link: str, fetched: Fetched) -> bool:
        """Whether an export wrote rows back into this index, so that any of its rows may be stale."""
        marker = self.site.export_marker
        is_index = any(link == index.link for index in INDEXES)
        return marker is not None and is_index and exported.was_merged(marker, link, sha256(fetched.raw))

    def read_of_last_run(self, kind: str, link: str, epoch: int, *, candidate_path: str) -> Document:
        """A record that is written anew if its epoch is run again. An archive would otherwise give the first run's."""
        document = self.read(kind, link)
        if len(self.site.versions(link)) < 2:
            return document
        superseded = {entry.hint("candidate") for entry in self.entries(LEDGER, epoch) if entry.hint("superseded")}
        if document.hint(candidate_path) in superseded:
            for _, copy in self.archived(kind, link):
                if copy.hint(candidate_path) not in superseded:
                    return replace(copy, is_stale=False)
        return document

    def side_file(self, kind: str, link: str, *, rolling: bool = False) -> Document | None:
        """A file that an audit can go on without. If it is unreadable and not just absent, that is noted."""
        return self.site.unless_unreadable(link, lambda: self.read(kind, link, rolling=rolling))

    def rolling(self, kind: str, link: str) -> Document | None:
        """A rolling side file, read once."""
        if link not in self._rolling:
            self._rolling[link] = self.side_file(kind, link, rolling=True)
        return self._rolling[link]

    def archived(self, kind: str, link: str, epoch: int | None = None) -> list[tuple[float, Document]]:
        """Readable copies from the store, oldest first, with the time at which each was first seen.

        Of very many copies, only enough are read to cover every row, and those of `epoch`.
        """
        versions = [version for version in self.site.versions(link) if version.sha256]

        def read(place: int) -> Document | None:
            return self._copy(kind, link, str(versions[place].sha256))

        def is_of_rounds(place: int) -> bool:
            copy = read(place)
            return copy is not None and copy.hint("schema") == LORA_SCHEMA

        def newest_epoch(place: int) -> int:
            copy = read(place)
            return copies.newest_epoch(copy.data if copy else None)

        total = len(versions)
        if link == MANIFEST and total > copies.READ_ALL:
            # Those of the LoRA protocol come last, and name no epoch to bisect by.
            total = bisect_left(range(total), True, key=is_of_rounds)
        readable = []
        for place in copies.choose(total, newest_epoch, epoch):
            copy = read(place)
            if copy:
                readable.append((versions[place].first_seen, copy))
        return readable

    def _copy(self, kind: str, link: str, sha: str) -> Document | None:
        if (link, sha) not in self._copies:
            self._copies[link, sha] = None
            try:
                self._copies[link, sha] = replace(read_document(kind, self.site.stored(link, sha)), is_stale=True)
            except DamagedObjectError as error:
                self.unreadable[f"{link} {sha}"] = f"an archived copy of {link}: {error}"
            except ReplayError:
                pass  # It was malformed as published, or a repair has set it aside.
        return self._copies[link, sha]

    def rows_where(self, index: Index, key: str, value: object) -> list[Document]:
        """The live index's rows with this value, or else those of the newest archived copy that has any."""
        live = self.rolling(index.kind, index.link)
        rows = self.rows_of(index, live, (key, value)) if live else []
        if rows:
            return rows
        for _, copy in reversed(self.archived(index.kind, index.link)):
            if rows := self.rows_of(index, copy, (key, value)):
                return rows
        return []

    def entries(self, index: Index, epoch: int) -> list[Document]:
        """An epoch's rows. Only one that was run twice has more than one."""
        return self.rows_where(index, index.key, epoch)

    def rows_of(self, index: Index, copy: Document, wanted: tuple[str, object] | None = None) -> list[Document]:
        """The rows of one copy of an index, or those that have the wanted key and value."""
        try:
            places = None
            if wanted:
                key, value = wanted
                if (copy, key) not in self._places:
                    self._places[copy, key] = copy.places_by(index.rows, key)
                places = self._places[copy, key].get(value, [])
            rows = copy.rows(index.kind, index.rows, places)
        except InputError as error:
            if not copy.is_stale:
                self.unreadable[index.link] = str(error)
            return []
        if not copy.is_stale:
            self._faults += [row.faults for row in rows if row.faults]
        return rows

    def all_rows(self, index: Index) -> list[Document]:
        """The live index merged with every archived copy. The newest copy of each row wins."""
        if index not in self._rows:
            live = self.rolling(index.kind, index.link)
            merged = self._by_key(index, self.rows_of(index, live)) if live else {}
            for _, copy in reversed(self.archived(index.kind, index.link)):
                merged = self._by_key(index, self._rows_apart_from(index, copy, merged)) | merged
            rows = [row for group in merged.values() for row in group]
            self._rows[index] = sorted(rows, key=lambda row: row[index.key])
        return self._rows[index]

    def _rows_apart_from(self, index: Index, copy: Document, known: Container[object]) -> list[Document]:
        """Copies repeat nearly all of each other's rows, and validating a row is most of the work."""
        try:
            places = copy.places_by(index.rows, index.key)
        except InputError:
            return []
        return [row for key in places if key not in known for row in copy.rows(index.kind, index.rows, places[key])]

    def _by_key(self, index: Index, rows: list[Document]) -> dict[object, list[Document]]:
        """Rows that share a key are all kept, so that an audit can see the repeat."""
        grouped: dict[object, list[Document]] = {}
        for row in rows:
            try:
                grouped.setdefault(row[index.key], []).append(row)
            except MissingFieldError as error:
                if not row.is_stale:
                    self.unreadable.setdefault(index.link, str(error))
        return grouped

    def payees(self) -> list[Document]:
        """Those whom k1.json pays. Raises MissingFieldError if it is there and has no such list."""
        k1 = self.rolling(K1.kind, K1.link)
        return k1.each("payees") if k1 else []

    @property
    def manifest(self) -> Document | None:
        """The present mining.json, if it can be read."""
        return self.rolling("manifest", MANIFEST)

    def manifests_of(self, epoch: int) -> list[Document]:
        """The announcements made during one epoch: live, archived, or kept by an export."""
        held = [self.manifest]
        held += [copy for _, copy in self.archived("manifest", MANIFEST, epoch)]
        if self.site.folder or self.site.export_marker:
            held.append(self.rolling("manifest", manifest_link(epoch)))
        return [copy for copy in held if copy and copy.hint("training.epoch_index") == epoch]

    @property
    def moved_on(self) -> str | None:
        """A note for the user if the site now runs the LoRA protocol, and otherwise None."""
        if self.manifest is None or self.manifest.hint("schema") != LORA_SCHEMA:
            return None
        last = f"epoch {self.epochs[-1]}" if self.epochs else f"about epoch {real_run.LAST_KNOWN_EPOCH}"
        return f"{MANIFEST} is of the LoRA protocol ({LORA_SCHEMA}): use `replay round`; the last turn is {last}"

    @property
    def authority(self) -> str | None:
        """The key that signatures are held against: the pinned one, or else the manifest's own.

        A manifest of the LoRA protocol names none, so the last archived one that did stands in.
        """
        if self._pinned_authority:
            return self._pinned_authority
        manifests = [self.manifest] if self.manifest else []
        if self.manifest and self.manifest.hint("schema") == LORA_SCHEMA:
            manifests = [copy for _, copy in reversed(self.archived("manifest", MANIFEST))]
        stated = next(filter(None, (each.hint("authority") for each in manifests)), None)
        return stated.lower() if stated else None

    @property
    def is_pinned(self) -> bool:
        """Whether the authority's key comes from the user or from us, and not from the site."""
        return self._pinned_authority is not None

    def is_real_run(self, run_id: str | None = None) -> bool:
        """Whether our table of the real run applies. A turn cannot escape it by renaming its run."""
        announced = self.manifest.hint("run_id") if self.manifest else None
        return self._is_default_source or real_run.RUN_ID in (run_id, announced)

    @cached_property
    def epochs(self) -> list[int]:
        """In order, every epoch that the index of turns lists or once listed."""
        return sorted({row["epoch"] for row in self.all_rows(TURNS)})

    @cached_property
    def decided_epochs(self) -> list[int]:
        """In order, every epoch that should have a turn: any file gives it a decided candidate, or pays for it."""
        epochs = {row["epoch"] for row in self.all_rows(REVEALS)}
        for index, words in WINNING_WORDS.items():
            for row in self.all_rows(index):
                has_won = any(row.hint(key) in winning for key, winning in words.items())
                has_lost = any(row.hint(key) == "red" for key in words) and not row.has("chart_status")
                if has_won or (has_lost and row.hint("candidate")):
                    epochs.add(row[index.key])
        with suppress(MissingFieldError):
            epochs |= {payee["green_epoch"] for payee in self.payees()}
        first = real_run.FIRST_TURN_EPOCH if self.is_real_run() else 0
        return sorted({epoch for epoch in epochs if epoch >= first}.union(self.epochs))

    @cached_property
    def _decided(self) -> set[int]:
        return set(self.decided_epochs)

    @cached_property
    def mentioned_epochs(self) -> list[int]:
        """In order, every epoch that has a row anywhere, whatever it says."""
        numbers = {row[index.key] for index in WINNING_WORDS for row in self.all_rows(index)}
        return sorted(numbers.union(self.decided_epochs))

    def resolve(self, epoch: int | str) -> int:
        """The number of an epoch as the user wrote it, which may be `latest`."""
        if str(epoch).strip().lower() != "latest":
            return parse_epoch(str(epoch))
        listed = self.epochs
        newer = [number for number in self.mentioned_epochs if not listed or number > listed[-1]]
        # A decision is announced a little before its turn is published.
        for number in reversed(newer[-MAX_UNLISTED_TRIED:]):
            if self.has_turn(number):
                return number
        if not listed:
            reason = self.unreadable.get(TURNS.link) or self.moved_on or f"{TURNS.link} is missing or lists no turn"
            raise NotFoundError(f"{reason}; name an epoch, or check --source")
        return listed[-1]

    def has_turn(self, epoch: int) -> bool:
        """Whether anything stands at an epoch's link. If it is malformed or unreadable, its audit will say so."""
        try:
            self.site.read(turn_link(epoch))
        except NotFoundError:
            return False
        except ReplayError:
            pass
        return True

    def turn(self, epoch: int) -> Turn:
        """An epoch's turn.json, salvaged. If there is none, the error says which turns the source has."""
        try:
            return self._turn(epoch)
        except NotFoundError as error:
            known = self.epochs
            hint = "check the epoch and --source"
            if epoch in self._decided:
                hint = "the site lists this turn as decided, so it is not published yet or was taken down"
            elif known:
                hint = f"this source has turns from {known[0]} to {known[-1]}"
            raise NotFoundError(f"{error}; {self.moved_on or hint}") from None

    def side_turn(self, epoch: int) -> Turn | None:
        """A turn as a side file of another audit."""
        return self.site.unless_unreadable(turn_link(epoch), lambda: self._turn(epoch))

    def _turn(self, epoch: int) -> Turn:
        document = self.read_of_last_run("turn", turn_link(epoch), epoch, candidate_path="candidate.id")
        return Turn(document.name, document.data, faults=document.faults)

    @cached_property
    def opening(self) -> Document:
        """The signed file that names the current head and links to its files."""
        return self.follow_chain(self.manifest)

    def refreshed_opening(self) -> Document:
        """The opening as it is now, for when its links have expired."""
        return self.follow_chain(self.read("manifest", MANIFEST, rolling=True))

    def follow_chain(self, manifest: Document | None) -> Document:
        """mining.json -> current.json -> opening.json, each link checked before the next is followed."""
        if manifest is None or not manifest.has("current_url") or not self.authority:
            raise NotFoundError(f"{MANIFEST} gives no link to the current head")
        current = self._signed("current", manifest["current_url"])
        opening = self._signed("opening", current["payload.manifest_url"])
        if digest(opening.data) != current["payload.manifest_sha256"]:
            raise SourceError(f"{opening.name}: not the opening that {current.name} names; try again")
        if digest(opening["payload.checkpoint.files"]) != opening["payload.checkpoint.id"]:
            raise BrokenChainError(f"{opening.where('payload.checkpoint.id')} is not the digest of its files")
        return opening

    def _signed(self, kind: str, link: str) -> Document:
        envelope = self.read(kind, link, rolling=True)
        if unsigned := [message for path, message in envelope.faults.items() if not path.startswith("payload.")]:
            raise InputError(unsigned[0])
        fault = signature_fault(envelope.data, str(self.authority))
        if fault:
            raise BrokenChainError(f"{envelope.name}: {fault}")
        return envelope
