"""The first protocol, of turns, as the commands see it. It implements `replay.publishers.protocol.SiteProtocol`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay.errors import InputError
from replay.progress import Progress
from replay.publishers.affine.publisher import GATE_INDEX, LEDGER
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.record import epoch_number
from replay.publishers.miner import NamedMiner
from replay.publishers.protocol import Request
from replay.publishers.source import LORA_SCHEMA, SiteChoice
from replay.report import Report

if TYPE_CHECKING:
    from replay.archive.protocol import Archivable
    from replay.audit.fixtures import Copier
    from replay.audit.options import Options
    from replay.audit.preview.proposal import Proposal
    from replay.audit.step import Outcome, PublishedStep
    from replay.publishers.submission import Submission
    from replay.store.store import Store
    from replay.watch.protocol import Watched

GRADING_SECONDS = 30.0


class Turns:
    name = "turns"

    def is_run_by(self, manifest: Any) -> bool:
        return isinstance(manifest, dict) and "training" in manifest and manifest.get("schema") != LORA_SCHEMA

    def names(self, target: str) -> bool:
        return epoch_number(target) is not None and not target.strip().isdigit()

    def owns(self, data: Any) -> bool:
        return isinstance(data, dict) and "epoch" in data

    def has_step(self, choice: SiteChoice, target: str) -> bool:
        publisher, epoch = Source.of(choice).open(), epoch_number(target)
        if epoch is None:
            return False
        return publisher.side_turn(epoch) is not None or any(
            publisher.entries(each, epoch) for each in (LEDGER, GATE_INDEX)
        )

    def has_history(self, choice: SiteChoice) -> bool:
        return bool(Source.of(choice).open().mentioned_epochs)

    def audit_gate(self, choice: SiteChoice, target: str, request: Request) -> Report:
        from replay.publishers.affine.gate.audit import audit_target

        request.allow_only("turn", "block_hash", "hotkey", "uid")
        block_hash = request.block_hash[-1] if request.block_hash else None
        return audit_target(target, Source.of(choice), block_hash, NamedMiner(request.hotkey, request.uid))

    def audit_ledger(self, choice: SiteChoice, file: Path | None, request: Request, progress: Progress) -> Report:
        from replay.publishers.affine.ledger.audit import audit_ledger

        request.allow_only("ledger of turns")
        return Source.of(choice).judge(lambda source: audit_ledger(source, file, progress))

    def audit_grades(self, choice: SiteChoice, target: str, request: Request, progress: Progress) -> Report:
        from replay.publishers.affine.grades import audit_grades

        request.allow_only("turn", "tasks", "head", "timeout", "threads")
        tasks = request.tasks
        if tasks is None:
            raise InputError("--tasks is missing; a turn needs the pool's file of answers. For a round, check --source")
        seconds = GRADING_SECONDS if request.timeout is None else request.timeout

        def audit(source: Source) -> Report:
            publisher = source.open()
            return audit_grades(
                publisher, publisher.resolve(target), tasks, request.head, seconds, progress, request.threads
            )

        return Source.of(choice).judge(audit)

    def describe(
        self, choice: SiteChoice, target: str, options: "Options", request: Request, progress: Progress
    ) -> "PublishedStep[Outcome]":
        from replay.publishers.affine.turn.step import describe_turn

        request.allow_only("turn")
        publisher = Source.of(choice).open()
        return describe_turn(publisher, publisher.resolve(target), options)

    def propose(
        self,
        choice: SiteChoice,
        file: "Submission",
        at: str | None,
        options: "Options",
        request: Request,
        progress: Progress,
    ) -> "Proposal":
        from replay.publishers.affine.preview.proposal import propose_turn

        request.allow_only("turn", "hotkey")
        return propose_turn(Source.of(choice).open(), file, at, options, request.hotkey, progress)

    def archive(self) -> Callable[[SiteChoice], "Archivable"]:
        from replay.publishers.affine.archiving import AffineArchive, WatchMemory

        memory = WatchMemory()
        return lambda choice: AffineArchive(Source.of(choice).open(archiving=not choice.offline), memory)

    def watched(self, choice: SiteChoice) -> "Watched":
        from replay.publishers.affine.watching import WatchedTurns

        return WatchedTurns(Source.of(choice))

    def copier(
        self, choice: SiteChoice, target: str, options: "Options", request: Request, progress: Progress
    ) -> "Copier":
        from replay.publishers.affine.turn.fixture import TurnCopier

        request.allow_only("turn")
        publisher = Source.of(choice).open()
        return TurnCopier(publisher, publisher.resolve(target), options)

    def read_fixture(
        self, folder: Path, stated: Mapping[str, Any], options: "Options", store: "Store"
    ) -> "PublishedStep[Outcome]":
        from replay.publishers.affine.turn.fixture import read_turn

        return read_turn(folder, stated, options, store)
