"""One visit to a site's JSON files: every file that it lists, and every file that it once had."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from replay import jsontext
from replay.errors import InputError, MissingFieldError, NotFoundError, ReplayError
from replay.progress import Progress
from replay.protocols.affine import publisher as paths
from replay.protocols.affine.publisher import Publisher
from replay.protocols.affine.turn import Turn

ROLLING = (paths.MANIFEST, paths.CURRENT_ROUND, "/gate/zbar.json", *(index.link for index in paths.INDEXES))


def is_rolling(link: str) -> bool:
    return link in ROLLING or not link.startswith(("/k1/turns/", "/gate/reveal/", "/gate/heldout/", "/checkpoints/"))


@dataclass
class Crawl:
    publisher: Publisher
    progress: Progress
    settled: set[str] = field(default_factory=set)
    """Links that need no new look on this visit."""
    turns: list[Turn] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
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
        self.progress.start("Saving turns", len(epochs))
        for epoch in epochs:
            self._save(paths.reveal_link(epoch))
            self._save_turn(epoch)
            self.progress.advance(1)
        for round_id in dict.fromkeys(each for each in rounds if isinstance(each, str)):
            self._save(paths.round_link(round_id))
        for link in site.archived_links():
            if not is_rolling(link):
                self._save(link, jsontext.MAX_BATCH_BYTES)

    def _save(self, link: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> None:
        try:
            name = self.publisher.site.name(link)
            if name not in self.visited and name not in self.settled:
                self.visited.add(name)
                self.publisher.site.read_live(link, limit)
        except NotFoundError:
            pass
        except ReplayError as error:
            self.faults.append(str(error))

    def _save_turn(self, epoch: int) -> None:
        self._save(link := paths.turn_link(epoch))
        for _, document in self.publisher.archived("turn", link):
            self.turns.append(turn := Turn(document.name, document.data))
            for each, _, _ in batch_files(turn):
                self._save(each, jsontext.MAX_BATCH_BYTES)


def batch_files(turn: Turn) -> Iterator[tuple[str, str, str]]:
    """Each file of the turn's batch: its link, its usual path and its hash."""
    with suppress(MissingFieldError):
        if turn.is_free_file and not turn.is_withheld:
            yield turn.get("batch.url") or turn.batch_path, turn.batch_path, turn["turn.file_sha256"]
        for selected in () if turn.is_free_file else turn.each("dispatch.selected"):
            usual = turn.document_path(selected)
            yield selected.get("document.url") or usual, usual, selected["document.sha256"]
