"""The LoRA protocol, of rounds, as the commands see it. It implements `replay.publishers.protocol.SiteProtocol`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay import jsontext
from replay.errors import InputError
from replay.hashing import sha256
from replay.progress import Progress
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.publisher import RoundsPublisher, is_manifest
from replay.publishers.affine_lora.record import Round
from replay.publishers.protocol import Request
from replay.publishers.source import SiteChoice
from replay.report import Report
from replay.sources.site import Fetched

if TYPE_CHECKING:
    from replay.archive.protocol import Archivable
    from replay.audit.adaptation import Adaptation, WantedHead
    from replay.audit.fixtures import Copier
    from replay.audit.options import Options
    from replay.audit.preview.proposal import Proposal
    from replay.audit.series import Series
    from replay.audit.step import PublishedStep
    from replay.publishers.affine_lora.gate.audit import Asked
    from replay.publishers.submission import Submission
    from replay.store.store import Store
    from replay.watch.protocol import Watched

_OF_A_ROUND = ("block_hash", "hotkey", "uid", "params", "tasks")


class Rounds:
    name = "rounds"

    def is_run_by(self, manifest: Any) -> bool:
        return is_manifest(manifest)

    def names(self, target: str) -> bool:
        return ids.round_number(target) is not None and target.strip()[0] in "rR"

    def owns(self, data: Any) -> bool:
        if not isinstance(data, dict):
            return False
        return is_manifest(data) or any(self.names(str(data.get(key))) for key in ("round_id", "round"))

    def has_step(self, choice: SiteChoice, target: str) -> bool:
        number = ids.round_number(target)
        return number is not None and _open(choice).any_record(number) is not None

    def has_history(self, choice: SiteChoice) -> bool:
        publisher = _open(choice)
        return bool(publisher.history or publisher.listed_rounds)

    def audit_gate(self, choice: SiteChoice, target: str, request: Request) -> Report:
        from replay.publishers.affine_lora.gate.audit import RoundFiles, audit_judging

        request.allow_only("round's judging", *_OF_A_ROUND)
        asked, path = _asked(request), Path(target).expanduser()
        is_file = ids.round_number(target) is None and target.strip().lower() != "latest" and path.is_file()
        given = _read(path) if is_file else None
        if given and is_manifest(given.data):
            raise InputError(f"{path}: a manifest, not a round; give a round.json, or use `verify ledger`")

        def audit(choice: SiteChoice) -> Report:
            publisher = _open(_beside(choice, path) if given else choice, asked)
            if given:
                publisher.site.inputs[given.name] = sha256(given.raw)
                record = publisher.salvaged(Round, "lora-round", given)
            else:
                record = publisher.round(publisher.resolve(target))
            return audit_judging(RoundFiles(publisher, record, asked))

        return choice.judge(audit)

    def audit_ledger(self, choice: SiteChoice, file: Path | None, request: Request, progress: Progress) -> Report:
        from replay.publishers.affine_lora.ledger.audit import audit_ledger

        request.allow_only("ledger", "params", "hotkey", "uid")
        asked, given = _asked(request), _read(file) if file else None
        if given and not is_manifest(given.data):
            raise InputError(f"{file}: a round, not a manifest; give a mining.json, or use `verify gate-reveal`")

        def audit(choice: SiteChoice) -> Report:
            site = (_beside(choice, file) if file else choice).site()
            publisher = RoundsPublisher(site, asked.params, given)
            if given:
                site.inputs[given.name] = sha256(given.raw)
                _require_same_run(publisher, given.name)
            return audit_ledger(publisher, asked.miner, progress)

        return choice.judge(audit)

    def audit_grades(self, choice: SiteChoice, target: str, request: Request, progress: Progress) -> Report:
        from replay.publishers.affine_lora.gate.audit import RoundFiles
        from replay.publishers.affine_lora.replies.audit import Regrading, audit_grades

        request.allow_only("round's grades", "tasks", "sample", "seed", "threads", "timeout")
        asked = _asked(request)
        how = Regrading.of(request, progress)

        def audit(choice: SiteChoice) -> Report:
            publisher = _open(choice)
            return audit_grades(RoundFiles(publisher, publisher.round(publisher.resolve(target)), asked), how)

        return choice.judge(audit)

    def describe(
        self, choice: SiteChoice, target: str, options: "Options", request: Request, progress: Progress
    ) -> "PublishedStep[Adaptation]":
        from replay.publishers.affine_lora.step import describe_round

        _refuse_turn_flags(options)
        asked = _asked(request)
        publisher = _open(choice, asked)
        return describe_round(publisher, publisher.resolve(target), options, asked, progress)

    def series(self, choice: SiteChoice, first: str, last: str, request: Request, progress: Progress) -> "Series":
        """The rounds of a range."""
        from replay.publishers.affine_lora.step import round_series

        return round_series(choice, first, last, _asked(request), progress)

    def wanted_head(
        self, choice: SiteChoice, version: str, given: Mapping[str, str], progress: Progress
    ) -> "WantedHead":
        """A head and the way to its weights. `given` has the user's own folders."""
        from replay.publishers.affine_lora.chain import Chain
        from replay.publishers.affine_lora.head import wanted_head
        from replay.publishers.affine_lora.weights import Weights

        weights = Weights(Chain(_open(choice)), given, progress)
        return wanted_head(weights, version, from_given_master="master" in given)

    def propose(
        self,
        choice: SiteChoice,
        file: "Submission",
        at: str | None,
        options: "Options",
        request: Request,
        progress: Progress,
    ) -> "Proposal":
        from replay.publishers.affine_lora.preview.proposal import propose_entry

        _refuse_turn_flags(options)
        asked = _asked(request)
        return propose_entry(_open(choice, asked), file, at, options, asked, progress)

    def archive(self) -> Callable[[SiteChoice], "Archivable"]:
        from replay.publishers.affine_lora.archiving import RoundsArchive, RoundsMemory

        memory = RoundsMemory()
        return lambda choice: RoundsArchive(RoundsPublisher(choice.site(archiving=not choice.offline)), memory)

    def watched(self, choice: SiteChoice) -> "Watched":
        from replay.publishers.affine_lora.watching import WatchedRounds

        return WatchedRounds(choice)

    def copier(
        self, choice: SiteChoice, target: str, options: "Options", request: Request, progress: Progress
    ) -> "Copier":
        from replay.publishers.affine_lora.fixture import RoundCopier

        _refuse_turn_flags(options)
        publisher = _open(choice, _asked(request))
        return RoundCopier(publisher, publisher.resolve(target), options, progress)

    def read_fixture(
        self, folder: Path, stated: Mapping[str, Any], options: "Options", store: "Store"
    ) -> "PublishedStep[Adaptation]":
        from replay.publishers.affine_lora.fixture import read_round

        return read_round(folder, stated, options, store)


def _open(choice: SiteChoice, asked: "Asked | None" = None) -> RoundsPublisher:
    return RoundsPublisher(choice.site(), asked.params if asked else ())


def _read(path: Path) -> Fetched:
    return Fetched.parse(str(path), jsontext.read_file(path))


def _asked(request: Request) -> "Asked":
    from replay.publishers.affine_lora.gate.audit import Asked

    return Asked.of(request)


def _beside(choice: SiteChoice, file: Path) -> SiteChoice:
    """For the user's file: the source named, or else the site or folder that it lies in. Never the default."""
    if choice.named:
        return choice
    parents = file.resolve().parents
    return replace(choice, place=next((each.parent for each in parents[:3] if each.name == "public"), parents[0]))


def _require_same_run(publisher: RoundsPublisher, name: str) -> None:
    """A manifest of another run is the user's slip, and not the publisher's lie."""
    files = {number: record for number in publisher.history if (record := publisher.side_round(number))}
    seeds = [(publisher.history[number].hint("round_seed"), each.hint("round_seed")) for number, each in files.items()]
    agreements = [listed == filed for listed, filed in seeds if listed and filed]
    if agreements and not any(agreements):
        raise InputError(f"{name}: history has no round_seed of this source's rounds; give its own site as --source")


def _refuse_turn_flags(options: "Options") -> None:
    flags = [f"--{role}" for role in ("reference", "candidate") if role in options.given]
    flags += ["--set"] * bool(options.overrides) + ["--sample"] * (options.sample is not None)
    if flags:
        raise InputError(f"{flags[0]} does not apply to a round; leave it out")
