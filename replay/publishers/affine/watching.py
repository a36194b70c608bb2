"""The site of turns as `replay.watch` sees it."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

from replay.audit.options import Options
from replay.audit.step import Outcome as StepOutcome
from replay.audit.step import PublishedStep
from replay.progress import Progress
from replay.publishers.affine.archiving import AffineArchive, WatchMemory
from replay.publishers.affine.ledger.audit import audit_ledger
from replay.publishers.affine.publisher import INDEXES, ROUNDS, AffinePublisher, parse_authority
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.series import INDEX_SECONDS
from replay.publishers.affine.turn.step import describe_turn
from replay.report import Report
from replay.watch.protocol import Listings, Pace, RecordTerms
from replay.watch.state import Outcome
from replay.watch.survey import objects_in

_SCHEMAS = (None, 1, 2)
"""What the manifests of this protocol have called themselves."""
_ROW_KEYS = (
    *("decision", "verdict", "applied", "status", "chart_status", "superseded", "signed_verdict", "thresholds"),
    *("head", "candidate", "commitment", "uid", "hotkey", "z", "paired_z", "heldout_round", "reveal"),
)
"""Those that a turn's audit can turn on. A row may also hold values that move with time."""
_OF_A_TURN = re.compile(r"/k1/turns/(\d{1,9})/(.+)|/gate/reveal/(\d{1,9})\.json")
_GATE_ROUND = re.compile(r"/gate/heldout/r[^/]+\.json")
_UNDECIDED_TRIED = 16
"""Of the newest epochs that no file gives a verdict, each of which may have a turn all the same."""


class WatchedTurns:
    """Implements `replay.watch.protocol.Watched`."""

    name = "turns"
    noun = "turn"
    listings: Sequence[str] = tuple(index.link for index in INDEXES)
    restless_keys: Collection[str] = ()
    late_checks: Collection[str] = ("gate.decision", "documents.hashes")
    main_checks: Mapping[str, str] = {
        "gate.decision": "the gate's decision follows from its grades",
        "rollouts.advantages": "the advantages follow from the batch",
        "weights.bounds": "every new weight lies within what the step allows",
        "weights.agreement": "the new weights follow from the batch (depth full)",
    }
    caveats: Sequence[str] = ("that the gate's grades and the rollouts' rewards are deserved", "what the chain paid")

    def __init__(self, source: Source) -> None:
        if source.authority is not None:
            parse_authority(source.authority)
        self._source = source
        self._publisher: AffinePublisher | None = None
        self._opened_at = 0.0

    def is_run_by(self, manifest: Any) -> bool:
        is_of_a_run = isinstance(manifest, dict) and ("training" in manifest or "run_id" in manifest)
        return is_of_a_run and manifest.get("schema") in _SCHEMAS

    def pace(self, manifest: Any) -> Pace:
        """The run of turns has ended, so no file of it is on its way."""
        return Pace()

    def rows(self, listings: Listings) -> dict[int, dict[str, list[Any]]]:
        rows: defaultdict[int, dict[str, list[Any]]] = defaultdict(dict)
        for index in INDEXES:
            for row in objects_in(listings, index.link, index.rows) if index is not ROUNDS else ():
                if type(epoch := row.get(index.key)) is int:
                    rows[epoch].setdefault(index.link, []).append([row.get(key) for key in _ROW_KEYS])
        return rows

    def steps(self, relisted: Collection[int]) -> tuple[set[int], dict[str, str]]:
        publisher = self._open()
        decided = set(publisher.decided_epochs)
        others = [epoch for epoch in publisher.mentioned_epochs if epoch not in decided]
        tried = {*others[-_UNDECIDED_TRIED:], *(epoch for epoch in others if epoch in relisted)}
        faults = {link: reason for link, reason in publisher.unreadable.items() if link in self.listings}
        return decided.union(filter(publisher.has_turn, tried)), faults

    def record_terms(self, link: str) -> RecordTerms | None:
        if match := _OF_A_TURN.fullmatch(link):
            return RecordTerms(int(match[1] or match[3]), is_pinned=match[2] not in (None, "turn.json"))
        return RecordTerms(None) if _GATE_ROUND.fullmatch(link) else None

    def final_values(self, link: str, content: Any) -> list[Any]:
        """No record of a turn may be rewritten at all."""
        return [content]

    def label(self, number: int) -> str:
        return str(number)

    def _open(self) -> AffinePublisher:
        """Quick turns share one reading of the indexes, which grow with the run."""
        if self._publisher is None or self._publisher.unreadable or time.monotonic() - self._opened_at > INDEX_SECONDS:
            self._publisher = self._source.open()
            self._opened_at = time.monotonic()
        self._publisher.forget_turn()
        return self._publisher

    def describe(self, number: int, options: Options, progress: Progress) -> PublishedStep[StepOutcome]:
        return describe_turn(self._open(), number, options)

    def outcome(self, report: Report) -> Outcome:
        gate = report.sections.get("gate") or {}
        uid = (report.sections.get("miner") or {}).get("uid")
        decision = gate.get("published_decision") or gate.get("decision")
        return Outcome.of(decision and decision.upper(), uid, gate.get("z"))

    def audit_ledger(self, progress: Progress) -> Report:
        return self._source.judge(lambda source: audit_ledger(source, None, progress))

    def archive(self, finished: Set[int]) -> AffineArchive:
        return AffineArchive(self._source.open(archiving=True), WatchMemory(finished_epochs=finished))
