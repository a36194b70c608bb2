"""Which JSON files Affine's site has: the rolling ones, and the turns, reveals and rounds that they list."""

from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field

from replay import jsontext
from replay.archive.crawl import Crawl
from replay.errors import InputError, MissingFieldError, NotFoundError
from replay.publishers.affine.publisher import (
    CURRENT_ROUND,
    INDEXES,
    MANIFEST,
    REVEALS,
    ROUNDS,
    AffinePublisher,
    reveal_link,
    round_link,
    turn_link,
)
from replay.publishers.affine.sampling.openings import extract_link
from replay.publishers.affine.turn.record import Turn
from replay.sources.exported import VERSIONS_FOLDER

RECENT_EPOCHS = 30
"""A watch keeps asking for the unlisted turns and reveals of this many of the newest epochs."""
ROLLING = (MANIFEST, CURRENT_ROUND, "/gate/zbar.json", *(index.link for index in INDEXES))
_WRITTEN_ONCE = ("/k1/turns/", "/gate/reveal/", "/gate/heldout/", "/checkpoints/", "/sampling/", VERSIONS_FOLDER)


def is_rolling(link: str) -> bool:
    """Whether the file may be rewritten. One outside the folders that we know is assumed to be."""
    return link in ROLLING or not link.startswith(_WRITTEN_ONCE)


@dataclass(frozen=True)
class BatchFile:
    """A free-file turn's batch, or one document of a native turn."""

    link: str
    """Where the turn says that it is, which may be on another host."""
    usual_path: str
    """Where a mirror keeps it."""
    sha256: str


def batch_files(turn: Turn) -> Iterator[BatchFile]:
    """The published files of a turn's batch, up to the first that the turn does not describe."""
    with suppress(MissingFieldError):
        if not turn.is_free_file:
            for selected in turn.each("dispatch.selected"):
                usual_path = turn.document_path(selected)
                link = selected.get("document.url") or usual_path
                yield BatchFile(link, usual_path, selected["document.sha256"])
        elif not turn.is_withheld:
            link = turn.get("batch.url") or turn.batch_path
            yield BatchFile(link, turn.batch_path, turn["turn.file_sha256"])


def archived_turns(publisher: AffinePublisher, epoch: int) -> list[Turn]:
    """Each readable version of an epoch's turn in the store, oldest first."""
    versions = publisher.archived("turn", turn_link(epoch))
    return [Turn(document.name, document.data, faults=document.faults) for _, document in versions]


@dataclass
class FileWalk:
    """Leads one crawl from the manifest and the indexes to every file that they name."""

    publisher: AffinePublisher
    crawl: Crawl
    saved_turns: set[tuple[int, int]]
    """Kept between visits: each epoch, with its number of versions, whose turn and batch are saved."""
    finished_epochs: Set[int]
    turns: list[Turn] = field(default_factory=list)
    """The turns read on this visit, which leaves out those that were already saved."""

    def run(self) -> None:
        """Save the rolling files, then each epoch's reveal, turn and batch, then the gate's rounds."""
        self._save_rolling_files()
        rows = []
        epochs = set()
        for index in INDEXES:
            if index is not ROUNDS:
                listed = self.publisher.all_rows(index)
                rows += listed
                epochs |= {row[index.key] for row in listed}
        round_ids = [row.hint("heldout_round") for row in rows]
        round_ids += [row["round_id"] for row in self.publisher.all_rows(ROUNDS)]

        self._save_epochs(sorted(epochs - self.finished_epochs))
        linked = {row["round_id"] for row in self.publisher.all_rows(ROUNDS) if row.hint("reveal")}
        for round_id in dict.fromkeys(each for each in round_ids if isinstance(each, str)):
            self.crawl.save(round_link(round_id), listed=round_id in linked)

    def _save_rolling_files(self) -> None:
        site = self.publisher.site
        # Read outside the crawl, so that an unreachable site ends the visit at its first file.
        try:
            raw = site.fetch(MANIFEST, jsontext.MAX_DOCUMENT_BYTES, rolling=True)
            jsontext.parse(raw, MANIFEST)
        except (NotFoundError, InputError):
            self.crawl.save(MANIFEST)
        for link in ROLLING:
            if link != MANIFEST:
                self.crawl.save(link)
        if not any(site.versions(link) for link in ROLLING):
            raise NotFoundError(f"{site.origin}: has no mining.json and no index; check --source")

    def _save_epochs(self, epochs: list[int]) -> None:
        published = set(self.publisher.decided_epochs)
        revealed = {row["epoch"] for row in self.publisher.all_rows(REVEALS)}
        is_first_visit = not self.saved_turns
        self.crawl.progress.start("Saving turns", len(epochs))
        for epoch in epochs:
            # Most epochs have no reveal, so a watch asks again only for recent or listed ones.
            is_worth_a_guess = is_first_visit or epoch > epochs[-1] - RECENT_EPOCHS
            if is_worth_a_guess or epoch in revealed:
                self.crawl.save(reveal_link(epoch), listed=epoch in revealed)
            if is_worth_a_guess or epoch in published:
                self._save_turn(epoch, listed=epoch in published)
            self.crawl.progress.advance(1)

    def _save_turn(self, epoch: int, *, listed: bool) -> None:
        link = turn_link(epoch)
        self.crawl.save(link, listed=listed)
        state = (epoch, len(self.publisher.site.versions(link)))
        if state in self.saved_turns:
            return
        faults_before = len(self.crawl.faults)
        for turn in archived_turns(self.publisher, epoch):
            self.turns.append(turn)
            self._save_batch(turn, epoch)
        if self.publisher.site.export_marker:
            self.crawl.save(extract_link(epoch))
        if len(self.crawl.faults) == faults_before:
            self.saved_turns.add(state)

    def _save_batch(self, turn: Turn, epoch: int) -> None:
        site = self.publisher.site
        for file in batch_files(turn):
            link = site.nearest(file.link, file.usual_path)
            self.crawl.save(link, jsontext.MAX_BATCH_BYTES, listed=True, sha=file.sha256)
            if not site.store.has(file.sha256):
                oddity = f"no copy of {file.usual_path} has the hash that turn {epoch} gives"
                self.crawl.oddities.append(oddity)
