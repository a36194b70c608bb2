"""A turn inside a regression fixture: a mirror of the files that its audit reads, and any withheld batch."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.archive.mirror import Mirror
from replay.audit.inputs import StepCheckpoints
from replay.audit.options import Options
from replay.audit.step import Outcome, PublishedStep, Role
from replay.checkpoints.checkpoint import Checkpoint
from replay.progress import Progress
from replay.publishers.affine.archive_files import batch_files
from replay.publishers.affine.archiving import add_master, write_copies
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn import masters
from replay.publishers.affine.turn.recipe import parse_overrides
from replay.publishers.affine.turn.step import describe_turn
from replay.sources.links import without_query
from replay.store.files import copy_file, write_bytes
from replay.store.store import Store

SITE = "site"
BATCH = "batch.json"


def read_turn(folder: Path, stated: Mapping[str, Any], options: Options, store: Store) -> PublishedStep[Outcome]:
    """The turn that a fixture holds. `stated` is its fixture.json."""
    batch = folder / BATCH if (folder / BATCH).exists() else None
    options = replace(options, batch=batch, overrides=parse_overrides(stated.get("overrides") or {}))
    publisher = Source(folder / SITE, stated.get("authority"), offline=True).open(store=store)
    return describe_turn(publisher, stated["epoch"], options)


class TurnCopier:
    """Copies a published turn into a new fixture. It implements `replay.audit.fixtures.Copier`."""

    def __init__(self, publisher: AffinePublisher, epoch: int, options: Options) -> None:
        self._publisher = publisher
        self._epoch = epoch
        self._options = options
        self._copies: dict[str, bytes] = {}
        publisher.site.copies = self._copies
        self.step = describe_turn(publisher, epoch, options)
        self.identity: Mapping[str, Any] = {"epoch": epoch}
        self.folder_name = f"turn-{epoch}"

    def copy(self, folder: Path, progress: Progress) -> dict[str, Any]:
        """Write every file that has been read, and the checkpoints. Returns what `read_turn` needs stated."""
        with ExitStack() as stack:
            checkpoints = StepCheckpoints(self.step, self._options, progress, stack)
            return self._copy(folder, {role: checkpoints.get(role) for role in checkpoints.wanted()})

    def _copy(self, folder: Path, checkpoints: Mapping[Role, Checkpoint]) -> dict[str, Any]:
        options = self._options
        turn = self._publisher.turn(self._epoch)
        mirror = Mirror(folder / SITE)
        if options.batch:
            write_bytes(folder / BATCH, jsontext.read_file(options.batch, jsontext.MAX_BATCH_BYTES))
        parents = masters.parent_turns(self._publisher, turn) if Role.MASTER in checkpoints else []
        authority = self._publisher.authority
        write_copies(mirror, self._copies, turn)
        for file in batch_files(turn):
            # A link within the site is followed in the fixture too, though it is not the usual one.
            link = without_query(file.link)
            if link.startswith("/") and link != file.usual_path and link in self._copies:
                write_bytes(mirror.path(link), self._copies[link])
        for role, checkpoint in checkpoints.items():
            if role is Role.MASTER:
                targets = add_master(mirror, turn.head_id, checkpoint.files, parents[-1].epoch if parents else None)
            elif role is Role.NEW_MASTER:
                targets = add_master(mirror, turn["candidate.id"], checkpoint.files, self._epoch)
            else:
                targets = mirror.add_checkpoint(checkpoint.id, checkpoint.files)
            for name, target in targets.items():
                copy_file(checkpoint.folder / name, target)
        return {"epoch": self._epoch, "authority": authority, "overrides": dict(options.overrides)}
