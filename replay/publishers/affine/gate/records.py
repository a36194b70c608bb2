"""Everything that a site says about one decision, and the checks that every era shares."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import CannotRunError, Findings, check
from replay.paired import Thresholds
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import claims, rounds
from replay.publishers.affine.gate.cells import Cells
from replay.publishers.affine.gate.claims import Claim
from replay.publishers.affine.publisher import CURRENT_ROUND, GATE_INDEX, ROUNDS, AffinePublisher
from replay.publishers.affine.turn.record import Turn
from replay.report import Check
from replay.wording import count, moment

TOLERANCE = 1e-9


@dataclass(frozen=True)
class GateAudit:
    checks: list[Check]
    scope: str
    summary: list[str]
    section: dict[str, Any]
    not_checked: tuple[str, ...] = ()


@dataclass
class Records:
    epoch: int
    publisher: AffinePublisher | None = None
    turn: Turn | None = None
    reveal: Document | None = None
    round: Document | None = None
    claims: list[Claim] = field(default_factory=list)
    block_hash: str | None = None
    """The auditor's own reading of the chain."""

    def first(self, name: str) -> Any:
        return next((claim.get(name) for claim in self.claims if claim.get(name) is not None), None)

    def needed(self, name: str) -> Any:
        if self.first(name) is None:
            places = [claim.where(name) for claim in self.claims if name in claim.paths]
            raise MissingFieldError(f"{places[0] if places else name} is missing")
        return self.first(name)

    @property
    def thresholds(self) -> Thresholds:
        own = rounds.own_thresholds(self.round) if self.round else {}
        unstated = {name: value for name, value in own.items() if self.first(name) is None}
        return Thresholds(*(unstated[name] if name in unstated else self.needed(name) for name in claims.THRESHOLDS))

    @property
    def states_thresholds(self) -> bool:
        """If not, some are only the usual ones, and cannot accuse."""
        return all(self.first(name) is not None for name in claims.THRESHOLDS)

    @property
    def is_real_run(self) -> bool:
        return self.publisher is not None and self.publisher.is_real_run(self.turn.run_id if self.turn else None)

    def hold(self, found: Findings, values: Mapping[str, Any], into: list[str] | None = None) -> None:
        """Every file that states one of these values must state it so."""
        for name, expected in values.items():
            for claim in self.claims:
                if claim.get(name) is not None:
                    found.equal(claim.where(name), expected, claim.get(name), TOLERANCE, into)

    def sources(self, name: str) -> int:
        return len({claim.document.name for claim in self.claims if claim.get(name) is not None})


@check("gate.records")
def agreement(found: Findings, records: Records) -> str:
    for document in filter(None, (records.turn, records.reveal)):
        found.field(document, "epoch", records.epoch)
    if records.reveal and records.reveal.get("revealed_after") and not claims.of_reveal(records.reveal).get("decision"):
        found.gaps.append(f"{records.reveal.where('revealed_after')} names no verdict")
    names = ("head", "candidate", "decision", *claims.THRESHOLDS)
    records.hold(found, {name: records.first(name) for name in names})
    if records.round and records.epoch not in real_run.RELAXED_BAR_EPOCHS and records.first("z_min") is not None:
        found.optional(records.round, "bar_z", records.first("z_min"))
    files = len({claim.document.name for claim in records.claims})
    if files < 2:
        raise CannotRunError("there is no other file to compare with; give --source", excused=True)
    return f"{files} files name the same head, candidate, thresholds and verdict"


def check_cells(found: Findings, tables: Iterable[tuple[str, Cells, int | None]]) -> str:
    """Each table is where it is, its cells, and the samples that each cell should have."""
    total = 0
    for where, cells, samples in tables:
        total += len(cells)
        for task, cell in cells.items():
            found.failures += [f"{where}.{task}.{fault}" for fault in cell.faults()]
            if cell.u is not None and cell.b > cell.u + (cell.x or 0):
                found.doubts.append(
                    f"{where}.{task} has {cell.b} cap hits, more than its unresolved and errored samples"
                )
        if odd := sum(samples is not None and cell.n not in (0, samples) for cell in cells.values()):
            found.doubts.append(f"{where} has {count(odd, 'cell')} without the stated {samples} samples")
    return f"{count(total, 'cell')} add up"


def _early_commitments(records: Records) -> Iterator[tuple[float, str]]:
    """The indexes are rewritten on every tick, so only a copy saved before the decision shows which came first."""
    if records.publisher is None:
        return
    for seen, index in records.publisher.archived(GATE_INDEX.kind, GATE_INDEX.link, records.epoch):
        for row in index.rows(GATE_INDEX.kind, GATE_INDEX.rows, records.epoch):
            if row.get("decision") is None and row.get("commitment"):
                yield seen, row["commitment"]
    if records.round:
        opened = records.round.get("opened_epoch")
        listed = records.publisher.archived(ROUNDS.kind, ROUNDS.link, opened)
        copies = [(seen, row) for seen, index in listed for row in index.rows(ROUNDS.kind, ROUNDS.rows)]
        for seen, row in copies + records.publisher.archived("round", CURRENT_ROUND, opened):
            if row["round_id"] == records.round["round_id"] and row.get("commitment") and not row.get("closed"):
                turns = row.get("turns")
                if not turns or (isinstance(turns, list) and not rounds.rows_of(row, records.epoch)):
                    yield seen, row["commitment"]


def committed_beforehand(found: Findings, records: Records, *allowed: str) -> str:
    early = sorted(_early_commitments(records))
    for seen, saved in early:
        if saved not in allowed:
            what = f"the commitment saved at {moment(seen)}, before the decision, was changed since:"
            found.equal(what, saved, allowed[0])
    if early:
        return f"it was archived at {moment(early[0][0])}, before the decision"
    return "no copy from before the decision is archived, so which came first is not shown"
