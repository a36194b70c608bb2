"""Affine's site as `replay.archive` sees it, and the parts of a mirror that only Affine has.

A visit's work is in `archive_files` and `archive_weights`. An export adds three things to the
archived files: batches at their usual paths, sampling contexts, and fp32 masters.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from replay.archive.crawl import Crawl
from replay.archive.mirror import Mirror
from replay.archive.saver import CheckpointSaver
from replay.document import Document
from replay.findings import Attempt
from replay.hashing import digest
from replay.publishers.affine import archive_files, archive_weights, provenance
from replay.publishers.affine.archive_files import FileWalk, archived_turns, batch_files
from replay.publishers.affine.archive_weights import NamedCheckpoints
from replay.publishers.affine.publisher import MANIFEST, AffinePublisher, master_link
from replay.publishers.affine.sampling.openings import Openings
from replay.publishers.affine.turn.masters import master_files
from replay.publishers.affine.turn.recipe import FIELDS
from replay.publishers.affine.turn.record import Turn
from replay.report import Report
from replay.sources.links import without_query
from replay.sources.site import Site
from replay.store.files import write_bytes, write_json
from replay.trust import Check


@dataclass
class WatchMemory:
    """What earlier visits finished, so that a watch does not do it again."""

    saved_turns: set[tuple[int, int]] = field(default_factory=set)
    checkpoints: NamedCheckpoints = field(default_factory=NamedCheckpoints)
    finished_epochs: Set[int] = frozenset()
    """Those that an earlier run saved, and that need no look at all."""


@dataclass
class AffineArchive:
    """Implements `replay.archive.protocol.Archivable`. The visits of a watch share one memory."""

    publisher: AffinePublisher
    memory: WatchMemory = field(default_factory=WatchMemory)

    @property
    def site(self) -> Site:
        return self.publisher.site

    def is_rolling(self, link: str) -> bool:
        """Only turns, batches, reveals, closed rounds and checkpoints are written once."""
        return archive_files.is_rolling(link)

    def may_vanish(self, link: str) -> bool:
        """The signed chain and the open round last only while they are current."""
        return link.endswith(("current.json", "opening.json"))

    def save_files(self, crawl: Crawl) -> None:
        """Save the manifest, the indexes and all that they list."""
        walk = FileWalk(self.publisher, crawl, self.memory.saved_turns, self.memory.finished_epochs)
        walk.run()
        self.memory.checkpoints.add(walk.turns)

    def save_checkpoints(self, saver: CheckpointSaver) -> list[Check]:
        """Save past checkpoints before the head, so that the head has a parent to be patched on."""
        return [
            archive_weights.check_authorization(self.publisher),
            archive_weights.save_named(self.publisher, saver, self.memory.checkpoints),
            archive_weights.save_head(self.publisher, saver),
        ]

    def with_source(self, report: Report) -> Report:
        """Add the authority, and the hashes of the files read."""
        return provenance.with_source(report, self.publisher)

    def export_before_files(self, mirror: Mirror) -> set[str]:
        """Write each batch file in the version that its turn names, and each native turn's sampling context."""
        self._export_sampling_contexts(mirror)
        store = self.site.store
        hashes = {}
        for turn in self._archived_turns:
            for file in batch_files(turn):
                if store.is_sound(file.sha256):
                    hashes[file.usual_path] = file.sha256
        for usual_path, sha in hashes.items():
            write_bytes(mirror.path(usual_path), store.read(sha))
        return set(hashes)

    def _export_sampling_contexts(self, mirror: Mirror) -> None:
        openings = Openings(self.publisher)
        for epoch in self.publisher.decided_epochs:
            for turn in archived_turns(self.publisher, epoch)[:1]:
                if not turn.is_free_file:
                    openings.export(mirror, turn, epoch)

    def checkpoint_ids(self) -> set[str]:
        """Those of the turns, and the heads that so far only a current.json has named."""
        paths = ("training.input_checkpoint", "candidate.id", FIELDS["reference"])
        ids = {turn.hint(path) for turn in self._archived_turns for path in paths}
        ids |= {pointer.hint("payload.checkpoint") for pointer in self._archived_pointers()}
        return {each for each in ids if each}

    def export_companions(self, mirror: Mirror, checkpoint_id: str) -> dict[Path, str]:
        """List the checkpoint's fp32 master, if the store has it."""
        listing = self.publisher.rolling("master", master_link(checkpoint_id))
        if listing is None:
            return {}
        files = Attempt(lambda: master_files(listing)).or_none()
        if not files or not self.site.store.has_bundle(digest(files)):
            return {}
        targets = add_master(mirror, checkpoint_id, files, listing.hint("epoch"))
        return {targets[name]: sha for name, sha in files.items()}

    @cached_property
    def _archived_turns(self) -> list[Turn]:
        turns = []
        for epoch in self.publisher.decided_epochs:
            turns += archived_turns(self.publisher, epoch)
        return turns

    def _archived_pointers(self) -> list[Document]:
        """Every current.json in the store that an archived manifest links to."""
        manifests = self.publisher.archived("manifest", MANIFEST)
        links = {manifest.hint("current_url") for _, manifest in manifests}
        pointers = []
        for link in links:
            if link:
                pointers += [pointer for _, pointer in self.publisher.archived("current", link)]
        return pointers


def write_copies(mirror: Mirror, copies: Mapping[str, bytes], turn: Turn) -> None:
    """Write the files that an audit of one turn read, given by name.

    The batch goes to its usual paths, wherever it came from. Other files from outside the site are
    left out.
    """
    usual_paths = {without_query(file.link): file.usual_path for file in batch_files(turn)}
    for name, raw in copies.items():
        matches = [usual for link, usual in usual_paths.items() if link.endswith(name) or usual == name]
        if matches:
            write_bytes(mirror.path(matches[0]), raw)
        elif name.startswith("/"):
            mirror.write_published(name, raw)


def add_master(mirror: Mirror, checkpoint_id: str, files: Mapping[str, str], epoch: int | None) -> dict[str, Path]:
    """List a checkpoint's fp32 master, and return where the caller must put each of its files."""
    listing_link = master_link(checkpoint_id)
    folder = listing_link.removesuffix(".json")
    links = {name: f"{folder}/{name}" for name in files}
    listing = {
        "checkpoint": checkpoint_id,
        "epoch": epoch,
        "files": {name: {"sha256": sha} for name, sha in files.items()},
        "download": {"files": links},
    }
    write_json(mirror.path(listing_link), listing)
    return {name: mirror.path(link) for name, link in links.items()}
