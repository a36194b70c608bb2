"""Everything that a site says about one decision, and the checks that every era shares."""

from collections.abc import Collection, Iterable, Iterator, Mapping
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
from replay.publishers.affine.gate.scoring import Decision, Grades
from replay.publishers.affine.publisher import CURRENT_ROUND, GATE_INDEX, ROUNDS, AffinePublisher
from replay.publishers.affine.turn.record import Turn
from replay.report import HOLDS
from replay.trust import ACCUSING, Basis, Check, nothing_to_check
from replay.wording import count, moment

DRAW_CHECKS = ("gate.commitment", "gate.draw")
MAIN_CHECKS = (*DRAW_CHECKS, "gate.decision")
TOLERANCE = 1e-9
"""For figures published as full doubles: wide enough for their rounding, and for little else."""
_FEWEST_DECIMALS = 2
_MOST_DECIMALS = 8
"""A figure that shows more is taken to be a full double."""


@dataclass(frozen=True)
class GateAudit:
    """The gate's part of a report, whether the report is of the gate alone or of a whole turn."""

    checks: list[Check]
    scope: str
    summary: list[str]
    section: dict[str, Any]
    not_checked: tuple[str, ...] = ()
    decision: Decision | None = None
    """Ours, if the cells are public. So are the grades."""
    grades: Grades | None = None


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
    other_runs: list[Claim] = field(default_factory=list)
    """What files say of another run of the same epoch."""
    is_superseded: bool = False
    """The other run replaced this one."""
    round_rows: list[Document] = field(default_factory=list)
    """This run's, in the round's file."""
    block_hash: str | None = None
    """The auditor's own reading of the chain."""

    def source_of(self, name: str) -> Claim | None:
        """The first claim that states a value."""
        return next((claim for claim in self.claims if claim.get(name) is not None), None)

    def first(self, name: str) -> Any:
        """The value in the first claim that states it, or None."""
        claim = self.source_of(name)
        return claim.get(name) if claim else None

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
    def verdict_basis(self) -> Basis:
        """What a finding rests on that the verdict does not follow from the thresholds."""
        of_round = rounds.stated_thresholds(self.round) if self.round else {}
        if self.epoch in real_run.RELAXED_BAR_EPOCHS:
            of_round.pop("z_min", None)
        if any(self.first(name) is None and name not in of_round for name in claims.THRESHOLDS):
            return Basis.INFERENCE
        source = self.source_of("decision")
        return source.basis("decision") if source else Basis.UNREAD

    @property
    def was_not_judged(self) -> bool:
        """RED by a timeout or a closed round, whatever the grades."""
        return any(claim.was_not_judged for claim in self.claims)

    @property
    def is_of_a_round(self) -> bool:
        """Whether the decision is of era C or D, as far as its files show."""
        if self.reveal:
            return rounds.is_of_a_round(self.reveal)
        return bool(self.round or self.first("heldout_round") or self.epoch >= real_run.ROUNDS_FROM_EPOCH)

    @property
    def is_real_run(self) -> bool:
        """Whether our table of the real run applies."""
        if self.publisher is None:
            return False
        return self.publisher.is_real_run(self.turn.run_id if self.turn else None)

    def require_equal(self, found: Findings, values: Mapping[str, Any], basis: Basis | None = None) -> None:
        """Every file that states one of these values must state it so. A summary may round it.

        `basis` replaces a record's or an outcome's where the expected value rests on something weaker.
        """
        for name, expected in values.items():
            for claim in self.claims:
                stated = claim.get(name)
                if stated is None or (claim.document.is_summary and is_rounding(stated, of=expected)):
                    continue
                own = claim.basis(name)
                found.equal(claim.where(name), expected, stated, TOLERANCE, basis if basis and own in ACCUSING else own)

    def require_agreement(self, found: Findings, names: Iterable[str]) -> None:
        """Every file that states one of these values must state it as the first does."""
        self.require_equal(found, {name: self.first(name) for name in names})

    def count_files_stating(self, name: str) -> int:
        """Several rows of one file count once."""
        return len({claim.document.name for claim in self.claims if claim.get(name) is not None})


def scope_of(subject: str, checks: Iterable[Check], needed: Collection[str], caveat: str) -> str:
    """The subject holds unless a check that it needs is undecided. A report that is no pass drops that claim."""
    if any(each.undecided and each.id in needed for each in checks):
        return f"{subject} is unconfirmed; {caveat}"
    return f"{subject}{HOLDS} {caveat}"


def rounding_slack(figure: float) -> float:
    """How far a summary's figure may lie from the one that it rounds, going by the decimals that it shows."""
    for decimals in range(_FEWEST_DECIMALS, _MOST_DECIMALS + 1):
        if round(figure, decimals) == figure:
            return 0.5 * 10**-decimals
    return 0.0


def is_rounding(stated: Any, *, of: Any) -> bool:
    return isinstance(stated, float) and isinstance(of, float) and abs(stated - of) <= rounding_slack(stated)


@check("gate.records")
def check_agreement(found: Findings, records: Records) -> str:
    """All files name the same epoch, checkpoints, thresholds and verdict."""
    for record in (records.turn, records.reveal):
        if record:
            found.field(record, "epoch", records.epoch)
    for claim in records.claims:
        claim.note_unread(found)
    for claim in records.other_runs:
        found.note(Basis.SUMMARY, f"{claim.document.where()} is of another run of epoch {records.epoch}")

    records.require_agreement(found, ("head", "candidate", "decision", *claims.THRESHOLDS))
    bar = records.source_of("z_min")
    if records.round and bar and records.epoch not in real_run.RELAXED_BAR_EPOCHS:
        found.optional(records.round, "bar_z", bar.get("z_min"), basis=bar.basis("z_min"))

    if all(records.count_files_stating(name) < 2 for name in ("head", "candidate", "decision")):
        raise nothing_to_check("there is no other file to compare with; give --source")
    files = len({claim.document.name for claim in records.claims})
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
            if cell.u is not None and cell.b > cell.n - cell.c - (cell.w or 0):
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
    if not total:
        raise nothing_to_check("no cell is published")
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
            is_other_run = any(claim.get("commitment") in (saved, None) for claim in records.other_runs)
            found.equal(what, saved, expected, basis=Basis.SUMMARY if is_other_run else Basis.OUTCOME)
    first_seen, _ = early[0]
    return f"it was archived at {moment(first_seen)}, before the decision"


def _early_in_gate_index(records: Records) -> Iterator[tuple[float, str]]:
    """When each archived copy without the decision was seen, and the commitment in it."""
    if records.publisher is None:
        return
    for seen, index in records.publisher.archived(GATE_INDEX.kind, GATE_INDEX.link, records.epoch):
        for row in records.publisher.rows_of(GATE_INDEX, index, ("epoch", records.epoch)):
            if not row.has("decision") and row.hint("commitment"):
                yield seen, row["commitment"]


def _early_in_rounds(records: Records) -> Iterator[tuple[float, str]]:
    """The same, from archived copies of the round while it was open and had not judged this turn."""
    if records.publisher is None or records.round is None:
        return
    opened = records.round.hint("opened_epoch")
    round_id = records.round["round_id"]
    copies = []
    for seen, index in records.publisher.archived(ROUNDS.kind, ROUNDS.link, opened):
        copies += [(seen, row) for row in records.publisher.rows_of(ROUNDS, index, ("round_id", round_id))]
    copies += records.publisher.archived("round", CURRENT_ROUND, opened)

    for seen, row in copies:
        if row.hint("round_id") != round_id or row.has("closed") or not row.hint("commitment"):
            continue
        # Era C's index only counts the turns, so there any turn could be this one.
        turns = row.hint("turns")
        if not turns or (isinstance(turns, list) and not rounds.rows_of(row, records.epoch)):
            yield seen, row["commitment"]
