"""Where a site keeps each file, and whose key signs for it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from replay.archive.mirror import mirror_link as mirror_link
from replay.document import Document
from replay.errors import InputError, NotFoundError, ReplayError, SourceError
from replay.hashing import digest, is_sha256
from replay.publishers.affine import copies, real_run
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn.record import Turn, parse_epoch
from replay.sources.site import Site
from replay.wording import brief

MANIFEST = "/mining.json"
CURRENT_ROUND = "/gate/heldout/current.json"
LORA_SCHEMA = "sn120-v2-public-1"


@dataclass(frozen=True)
class Index:
    """A file that is rewritten as the run goes on, and holds a list of rows."""

    kind: str
    link: str
    rows: str
    key: str = "epoch"


TURNS = Index("turns-index", "/k1/turns/index.json", "turns")
GATE_INDEX = Index("gate-index", "/gate/index.json", "entries")
LEDGER = Index("ledger", "/gate.json", "entries")
REVEALS = Index("reveal-index", "/gate/reveal/index.json", "reveals")
ROUNDS = Index("rounds-index", "/gate/heldout/index.json", "rounds", "round_id")
K1 = Index("k1", "/k1.json", "turns", "epoch_index")
INDEXES = (TURNS, GATE_INDEX, LEDGER, REVEALS, ROUNDS, K1)


def turn_link(epoch: int) -> str:
    return f"/k1/turns/{epoch}/turn.json"


def reveal_link(epoch: int) -> str:
    return f"/gate/reveal/{epoch}.json"


def round_link(round_id: str) -> str:
    return f"/gate/heldout/{round_id}.json"


def manifest_link(epoch: int) -> str:
    """Where an export keeps each epoch's manifest."""
    return f"/manifests/{epoch}.json"


def master_link(head_id: str) -> str:
    return f"/k1/fp32-master/{head_id}.json"


class BrokenChainError(SourceError):
    """A signature or hash on the way from mining.json to the head does not hold."""


class AffinePublisher:
    def __init__(self, site: Site, authority: str | None = None) -> None:
        self.site = site
        self._is_default = site.origin == real_run.SOURCE
        self._pinned = real_run.AUTHORITY if self._is_default else None
        if authority is not None:
            self._pinned = authority.strip().lower().removeprefix("0x")
            if not is_sha256(self._pinned):
                raise InputError(f"--authority: {brief(authority)!r} is not a public key; give its 64 hex digits")
        self._rolling: dict[str, Document | None] = {}
        self.unreadable: dict[str, str] = {}
        """Files that only serve for cross-checks, and could not be read."""

    def read(self, kind: str, link: str, *, rolling: bool = False) -> Document:
        return Document.of(kind, self.site.read(link, rolling=rolling))

    def rolling(self, kind: str, link: str) -> Document | None:
        """Read once for each audit. Its absence or a fault in it stops nothing."""
        if link not in self._rolling:
            self._rolling[link] = None
            try:
                self._rolling[link] = self.read(kind, link, rolling=True)
            except NotFoundError:
                pass
            except ReplayError as error:
                self.unreadable[link] = str(error)
        return self._rolling[link]

    def archived(self, kind: str, link: str, epoch: int | None = None) -> list[tuple[float, Document]]:
        """Readable copies from the store, oldest first, with the time at which each was first seen."""
        versions = [version for version in self.site.versions(link) if version.sha256]

        @cache
        def read(place: int) -> Document | None:
            with suppress(ReplayError):
                return Document.of(kind, self.site.stored(link, str(versions[place].sha256)))
            return None

        places = copies.choose(len(versions), lambda place: copies.newest_epoch((d := read(place)) and d.data), epoch)
        return [(versions[place].first_seen, copy) for place in places if (copy := read(place))]

    def entry(self, index: Index, epoch: int) -> Document | None:
        """An epoch's row. Once it has dropped out of the live index, the newest archived one."""
        live = self.rolling(index.kind, index.link)
        try:
            rows = live.rows(index.kind, index.rows, epoch) if live else []
            for _, copy in [] if rows else reversed(self.archived(index.kind, index.link)):
                rows = rows or copy.rows(index.kind, index.rows, epoch)
        except InputError as error:
            self.unreadable[index.link] = str(error)
            return None
        return rows[-1] if rows else None

    def all_rows(self, index: Index) -> list[Document]:
        """The live index merged with every archived copy. The newest copy of each row wins."""
        held = [*(copy for _, copy in self.archived(index.kind, index.link)), self.rolling(index.kind, index.link)]
        merged: dict[object, list[Document]] = {}
        for copy in filter(None, held):
            grouped: dict[object, list[Document]] = {}
            try:
                for row in copy.rows(index.kind, index.rows):
                    grouped.setdefault(row[index.key], []).append(row)
            except InputError as error:
                self.unreadable[index.link] = str(error)
            merged |= grouped
        return sorted((row for rows in merged.values() for row in rows), key=lambda row: row[index.key])

    @property
    def manifest(self) -> Document | None:
        return self.rolling("manifest", MANIFEST)

    def manifests_of(self, epoch: int) -> list[Document]:
        """The announcements made during one epoch."""
        held = [self.manifest, *(copy for _, copy in self.archived("manifest", MANIFEST, epoch))]
        if self.site.folder:
            held.append(self.rolling("manifest", manifest_link(epoch)))
        return [copy for copy in held if copy and copy.get("training.epoch_index") == epoch]

    @property
    def moved_on(self) -> str | None:
        """Set if the site now runs the LoRA protocol."""
        if self.manifest is None or self.manifest.get("schema") != LORA_SCHEMA:
            return None
        last = max(self.epochs(), default=f"about {real_run.LAST_KNOWN_EPOCH}")
        return f"{MANIFEST} is of the LoRA protocol ({LORA_SCHEMA}), not supported yet; the last epoch that is: {last}"

    @property
    def authority(self) -> str | None:
        stated = self.manifest.get("authority") if self.manifest and not self._pinned else None
        return self._pinned or (stated.lower() if stated else None)

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def is_real_run(self, run_id: str | None = None) -> bool:
        """A turn cannot leave the real run's table behind by renaming its run."""
        announced = self.manifest.get("run_id") if self.manifest else None
        return self._is_default or real_run.RUN_ID in (run_id, announced)

    def epochs(self) -> list[int]:
        return sorted({row["epoch"] for row in self.all_rows(TURNS)})

    def resolve(self, epoch: int | str) -> int:
        if str(epoch).strip().lower() != "latest":
            return parse_epoch(str(epoch))
        if not self.epochs():
            reason = self.unreadable.get(TURNS.link) or self.moved_on or f"{TURNS.link} is missing or lists no turn"
            raise NotFoundError(f"{reason}; name an epoch, or check --source")
        return self.epochs()[-1]

    def turn(self, epoch: int) -> Turn:
        try:
            return Turn.of("turn", self.site.read(turn_link(epoch)))
        except NotFoundError as error:
            known = self.epochs()
            hint = f"this source has turns from {known[0]} to {known[-1]}" if known else "check the epoch and --source"
            raise NotFoundError(f"{error}; {self.moved_on or hint}") from None

    @cached_property
    def opening(self) -> Document:
        return self.follow_chain(self.manifest)

    def refreshed_opening(self) -> Document:
        return self.follow_chain(self.read("manifest", MANIFEST, rolling=True))

    def follow_chain(self, manifest: Document | None) -> Document:
        """mining.json -> current.json -> opening.json, each link checked before the next is followed."""
        if manifest is None or not manifest.get("current_url") or not self.authority:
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
        if fault := signature_fault(envelope.data, str(self.authority)):
            raise BrokenChainError(f"{envelope.name}: {fault}")
        return envelope
