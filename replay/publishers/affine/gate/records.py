"""Everything that a site says about one decision, and the checks that every era shares."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Findings, check
from replay.paired import Thresholds
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import claims, rounds
from replay.publishers.affine.gate.cells import Cells
from replay.publishers.affine.gate.claims import Claim
from replay.publishers.affine.publisher import CURRENT_ROUND, GATE_INDEX, ROUNDS, AffinePublisher
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis, CannotRunError, Check
from replay.wording import count, moment

TOLERANCE = 1e-9
"""For figures published as full doubles: wide enough for their rounding, and for little else."""


@dataclass(frozen=True)
class GateAudit:
    """The gate's part of a report, whether the report is of the gate alone or of a whole turn."""

    checks: list[Check]
    scope: str
    summary: list[str]
    section: dict[str, Any]
    not_checked: tuple[str, ...] = ()


@dataclass
class Records:
    """The files of one decision, any of which may be absent, and what each of them claims."""

    epoch: int
    publisher: AffinePublisher | None = None
    turn: Turn | None = None
    reveal: Document | None = None
    round: Document | None = None
    claims: list[Claim] = field(default_factory=list)
    """In order of precedence."""
    block_hash: str | None = None
    """The auditor's own reading of the chain."""

    def first(self, name: str) -> Any:
        """The value in the first claim that states it, or None."""
        for claim in self.claims:
            value = claim.get(name)
            if value is not None:
                return value
        return None

    def required(self, name: str) -> Any:
        """As `first`, but raises MissingFieldError if no claim states the value."""
        value = self.first(name)
        if value is None:
            places = [claim.where(name) for claim in self.claims if name in claim.paths]
            raise MissingFieldError(f"{places[0] if places else name} is missing")
        return value

    @property
    def thresholds(self) -> Thresholds:
        """The decision's own thresholds, with its round's in place of any that no claim states."""
        fallback = rounds.fallback_thresholds(self.round) if self.round else {}
        values = {}
        for name in claims.THRESHOLDS:
            if self.first(name) is None and name in fallback:
                values[name] = fallback[name]
            else:
                values[name] = self.required(name)
        return Thresholds(**values)

    @property
    def states_thresholds(self) -> bool:
        """Whether claims state all four. If not, some are only the usual ones, and cannot accuse."""
        return all(self.first(name) is not None for name in claims.THRESHOLDS)

    @property
    def is_real_run(self) -> bool:
        """Whether our table of the real run applies."""
        if self.publisher is None:
            return False
        return self.publisher.is_real_run(self.turn.run_id if self.turn else None)

    def require_equal(self, found: Findings, values: Mapping[str, Any], basis: Basis = Basis.RECORD) -> None:
        """Every file that states one of these values must state it so.

        A difference is a failure, unless `into` names another list of `found`.
        """
        for name, expected in values.items():
            for claim in self.claims:
                stated = claim.get(name)
                if stated is not None:
                    found.equal(claim.where(name), expected, stated, TOLERANCE, basis)

    def require_agreement(self, found: Findings, names: Iterable[str]) -> None:
        """Every file that states one of these values must state it as the first does."""
        self.require_equal(found, {name: self.first(name) for name in names})

    def count_files_stating(self, name: str) -> int:
        """Several rows of one file count once."""
        return len({claim.document.name for claim in self.claims if claim.get(name) is not None})


@check("gate.records")
def check_agreement(found: Findings, records: Records) -> str:
    """All files name the same epoch, checkpoints, thresholds and verdict."""
    reveal = records.reveal
    if records.turn:
        found.field(records.turn, "epoch", records.epoch)
    if reveal:
        found.field(reveal, "epoch", records.epoch)
        if reveal.get("revealed_after") and not claims.of_reveal(reveal).get("decision"):
            found.note(Basis.UNREAD, f"{reveal.where('revealed_after')} names no verdict")

    records.require_agreement(found, ("head", "candidate", "decision", *claims.THRESHOLDS))
    bar = records.first("z_min")
    if records.round and bar is not None and records.epoch not in real_run.RELAXED_BAR_EPOCHS:
        found.optional(records.round, "bar_z", bar)

    files = len({claim.document.name for claim in records.claims})
    if files < 2:
        raise CannotRunError("there is no other file to compare with; give --source", excused=True)
    return f"{files} files name the same head, candidate, thresholds and verdict"


@dataclass(frozen=True)
class CellTable:
    """Cells as one file publishes them."""

    where: str
    cells: Cells
    samples: int | None = None
    """How many each cell should have, if the file says."""


def inspect_cells(found: Findings, tables: Iterable[CellTable]) -> str:
    """Note every cell whose counts do not add up. Returns the detail of a `gate.cells` that passes."""
    total = 0
    for table in tables:
        total += len(table.cells)
        for task, cell in table.cells.items():
            where = f"{table.where}.{task}"
            found.note(Basis.RECORD, *[f"{where}.{fault}" for fault in cell.faults()])
            # That a capped sample is never graded is our inference, so this cannot accuse.
            if cell.u is not None and cell.b > cell.u + cell.grader_errors:
                found.note(
                    Basis.INFERENCE, f"{where} has {cell.b} cap hits, more than its unresolved and errored samples"
                )

        if table.samples is not None:
            odd = sum(cell.n not in (0, table.samples) for cell in table.cells.values())
            if odd:
                found.note(
                    Basis.INFERENCE,
                    f"{table.where} has {count(odd, 'cell')} without the stated {table.samples} samples",
                )
    return f"{count(total, 'cell')} add up"


def compare_early_commitments(found: Findings, records: Records, expected: str, also_allowed: str | None = None) -> str:
    """Fail a commitment that changed after it was archived. Returns a clause on which came first.

    The indexes are rewritten on every tick, so only a copy saved before the decision shows that the
    commitment preceded it.
    """
    early = sorted([*_early_in_gate_index(records), *_early_in_rounds(records)])
    if not early:
        return "no copy from before the decision is archived, so which came first is not shown"
    for seen, saved in early:
        if saved not in (expected, also_allowed):
            what = f"the commitment saved at {moment(seen)}, before the decision, was changed since:"
            found.equal(what, saved, expected)
    first_seen, _ = early[0]
    return f"it was archived at {moment(first_seen)}, before the decision"


def _early_in_gate_index(records: Records) -> Iterator[tuple[float, str]]:
    """When each archived copy without the decision was seen, and the commitment in it."""
    if records.publisher is None:
        return
    for seen, index in records.publisher.archived(GATE_INDEX.kind, GATE_INDEX.link, records.epoch):
        for row in index.rows(GATE_INDEX.kind, GATE_INDEX.rows, records.epoch):
            if row.get("decision") is None and row.get("commitment"):
                yield seen, row["commitment"]


def _early_in_rounds(records: Records) -> Iterator[tuple[float, str]]:
    """The same, from archived copies of the round while it was open and had not judged this turn."""
    if records.publisher is None or records.round is None:
        return
    opened = records.round.get("opened_epoch")
    copies = []
    for seen, index in records.publisher.archived(ROUNDS.kind, ROUNDS.link, opened):
        copies += [(seen, row) for row in index.rows(ROUNDS.kind, ROUNDS.rows)]
    copies += records.publisher.archived("round", CURRENT_ROUND, opened)

    for seen, row in copies:
        if row["round_id"] != records.round["round_id"]:
            continue
        if row.get("closed") or not row.get("commitment"):
            continue
        # Era C's index only counts the turns, so there any turn could be this one.
        turns = row.get("turns")
        if not turns or (isinstance(turns, list) and not rounds.rows_of(row, records.epoch)):
            yield seen, row["commitment"]
