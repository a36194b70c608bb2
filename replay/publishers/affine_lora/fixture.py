"""A round inside a regression fixture: a mirror of the files that its audit reads, and the weights that it folds."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay.archive.mirror import Mirror
from replay.audit.adaptation import Adaptation
from replay.audit.options import Options
from replay.audit.step import PublishedStep
from replay.errors import InputError
from replay.findings import Attempt
from replay.hashing import digest
from replay.progress import Progress
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.batch.file import given_batch
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.gate.audit import Asked
from replay.publishers.affine_lora.publisher import LINKS, PINNED, RoundsPublisher, batch_link, params_link
from replay.publishers.affine_lora.step import describe_round
from replay.publishers.affine_lora.weights import Weights, side_files
from replay.publishers.source import SiteChoice
from replay.store.files import copy_file, write_bytes
from replay.store.store import Store

SITE = "site"


def read_round(folder: Path, stated: Mapping[str, Any], options: Options, store: Store) -> PublishedStep[Adaptation]:
    """The round that a fixture holds. `stated` is its fixture.json."""
    publisher = RoundsPublisher(SiteChoice(folder / SITE, offline=True).site(store=store))
    return describe_round(publisher, ids.parse_round(stated["round"]), options, Asked(), Progress())


class RoundCopier:
    """Copies a published round into a new fixture. It implements `replay.audit.fixtures.Copier`."""

    def __init__(self, publisher: RoundsPublisher, number: int, options: Options, progress: Progress) -> None:
        self._publisher = publisher
        self._options = options
        self._copies: dict[str, bytes] = {}
        publisher.site.copies = self._copies
        self._record = publisher.round(number)
        self.step = describe_round(publisher, number, replace(options, depth="weights"), Asked(), progress)
        self.identity: Mapping[str, Any] = {"round": self._record.id}
        self.folder_name = f"round-{self._record.id}"

    def copy(self, folder: Path, progress: Progress) -> dict[str, Any]:
        """Write every file that the audit reads, and its weights."""
        evidence, record = self.step.evidence, self._record
        if evidence.training and not evidence.adapter:
            raise InputError(f"{self._options.batch}: a losing entry's batch; a fixture holds the winner's")
        needs: list[Attempt[Any]] = [
            evidence.folds,
            *(evidence.folds.or_none() or ()),
            *([evidence.adapter.source] if evidence.adapter else []),
        ]
        if error := next((each.error for each in needs if each.error), None):
            raise InputError(f"{self.step.subject} cannot be made a fixture: {error}")
        self.step.own_findings()
        mirror = Mirror(folder / SITE)
        with ExitStack() as stack:
            for source in evidence.sources(with_training=True):
                checkpoint = source.open(stack, progress)
                for name, target in mirror.add_checkpoint(checkpoint.id, checkpoint.files).items():
                    copy_file(checkpoint.folder / name, target)
        if evidence.adapter:
            self._copy_side_files(mirror)
        if params := self._publisher.known_params(record):
            write_bytes(mirror.path(params_link(record["params_hash"])), ids.canonical(params.data))
        if self._options.batch and record.winner:
            self._copies[batch_link(record.id)] = given_batch(
                self._options.batch, [record.winner.row["batch_sha256"]], "the winner's file"
            ).raw
        self._copies.pop(LINKS, None)
        for link, raw in self._copies.items():
            if PINNED.fullmatch(link):
                write_bytes(mirror.path(link), raw)
            else:
                mirror.write_published(link, raw)
        return dict(self.identity)

    def _copy_side_files(self, mirror: Mirror) -> None:
        weights = Weights(Chain(self._publisher), self._options.given)
        head = weights.head(self._record["head_version_id"])
        files = side_files(head.files)
        for name, target in mirror.add_checkpoint(digest(files), files).items():
            write_bytes(target, weights.side_file(head, name))
