"""One visit to a site's JSON files: every file that it lists, and every file that it once had."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from replay import jsontext
from replay.errors import InputError, MissingFieldError, NotFoundError, RefusedError, ReplayError
from replay.progress import Progress
from replay.publishers.affine import publisher as paths
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn.record import Turn

RECENT_EPOCHS = 30
ROLLING = (paths.MANIFEST, paths.CURRENT_ROUND, "/gate/zbar.json", *(index.link for index in paths.INDEXES))


def is_rolling(link: str) -> bool:
    return link in ROLLING or not link.startswith(("/k1/turns/", "/gate/reveal/", "/gate/heldout/", "/checkpoints/"))


@dataclass
class Crawl:
    publisher: AffinePublisher
    progress: Progress
    settled: set[str] = field(default_factory=set)
    """Links that need no new look on this visit."""
    done: set[tuple[int, int]] = field(default_factory=set)
    """Kept between visits: each epoch, with its number of versions, whose turn and batch are saved."""
    turns: list[Turn] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    oddities: list[str] = field(default_factory=list)
    visited: set[str] = field(default_factory=set)

    def run(self) -> None:
        site, publisher = self.publisher.site, self.publisher
        try:
            site.read_live(paths.MANIFEST)
        except (NotFoundError, InputError):
            self._save(paths.MANIFEST)
        for link in ROLLING[1:]:
            self._save(link)
        if not any(site.versions(link) for link in ROLLING):
            raise NotFoundError(f"{site.origin}: has no mining.json and no index; check --source")
        rows = [row for index in paths.INDEXES if index is not paths.ROUNDS for row in publisher.all_rows(index)]
        epochs = sorted({row.get("epoch", row.get("epoch_index")) for row in rows})
        rounds = [row.get("heldout_round") for row in rows] + [r["round_id"] for r in publisher.all_rows(paths.ROUNDS)]
        published, revealed = set(publisher.epochs()), {row["epoch"] for row in publisher.all_rows(paths.REVEALS)}
        is_first = not self.done
        self.progress.start("Saving turns", len(epochs))
        for epoch in epochs:
            # Most epochs have no reveal, so a watch asks again only for recent or listed ones.
            if is_first or epoch in revealed or epoch > epochs[-1] - RECENT_EPOCHS:
                self._save(paths.reveal_link(epoch))
            if is_first or epoch in published or epoch > epochs[-1] - RECENT_EPOCHS:
                self._save_turn(epoch, epoch in published)
            self.progress.advance(1)
        for round_id in dict.fromkeys(each for each in rounds if isinstance(each, str)):
            self._save(paths.round_link(round_id))
        for link in site.archived_links():
            if not is_rolling(link):
                self._save(link, jsontext.MAX_BATCH_BYTES)

    def _save(self, link: str, limit: int = jsontext.MAX_DOCUMENT_BYTES, *, listed: bool = False) -> None:
        """Many links are only guesses. One that the site lists, or once served, should answer."""
        site = self.publisher.site
        try:
            if (name := site.name(link)) not in self.visited and name not in self.settled:
                self.visited.add(name)
                site.read_live(link, limit)
        except NotFoundError as error:
            if isinstance(error, RefusedError) and (listed or site.versions(link)):
                self.faults.append(str(error))
            elif listed and not site.versions(link):
                self.oddities.append(f"{site.name(link)} is listed, but not there")
        except ReplayError as error:
            self.faults.append(str(error))

    def _save_turn(self, epoch: int, listed: bool) -> None:
        self._save(link := paths.turn_link(epoch), listed=listed)
        state, troubles = (epoch, len(self.publisher.site.versions(link))), len(self.faults)
        for _, document in () if state in self.done else self.publisher.archived("turn", link):
            self.turns.append(turn := Turn(document.name, document.data))
            for each, usual, sha in batch_files(turn):
                self._save(each := self.publisher.site.nearest(each, usual), jsontext.MAX_BATCH_BYTES, listed=True)
                if not self.publisher.site.store.has(sha):
                    self.oddities.append(f"no copy of {usual} has the hash that turn {epoch} gives")
        if len(self.faults) == troubles:
            self.done.add(state)


def batch_files(turn: Turn) -> Iterator[tuple[str, str, str]]:
    """Each file of the turn's batch: its link, its usual path and its hash."""
    with suppress(MissingFieldError):
        if turn.is_free_file and not turn.is_withheld:
            yield turn.get("batch.url") or turn.batch_path, turn.batch_path, turn["turn.file_sha256"]
        for selected in () if turn.is_free_file else turn.each("dispatch.selected"):
            usual = turn.document_path(selected)
            yield selected.get("document.url") or usual, usual, selected["document.sha256"]
