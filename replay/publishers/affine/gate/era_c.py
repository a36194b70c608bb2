"""Era C: a secret set for each round, a baseline in blocks, and a test that allows for run noise.

These checks recompute one turn from its round's file. The test itself is in `era_c_maths`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Attempt, Findings, check
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import draws, era_c_maths, sample_checks
from replay.publishers.affine.gate.cells import Cell, Cells, itemised_total, read_cells
from replay.publishers.affine.gate.records import (
    TOLERANCE,
    CellTable,
    GateAudit,
    Records,
    check_agreement,
    inspect_cells,
)
from replay.publishers.affine.gate.scoring import Decision, Grades, pair_up
from replay.trust import Basis, nothing_to_check
from replay.wording import brief, count

_MIN_BLOCKS = 2
"""The selection, and one for the baseline."""
_CANDIDATE_SEED_BLOCK = 1
"""The block whose plan seed the publisher reuses for every candidate."""
_SAMPLES_PER_BLOCK = 4
"""As in the real run."""
_SIGMA_TOLERANCE = 1e-6
"""Our allowance: sigma is the root of a small difference, which magnifies rounding."""


@dataclass
class _RoundTurn:
    """One turn of a round. Parts are read on first use, so a missing one skips only its checks."""

    records: Records
    file: Document
    row: Document
    """The turn's entry in the round's file."""

    @cached_property
    def blocks(self) -> list[Cells]:
        """The head's cells: the selection, then the baseline's blocks."""
        # The lists of seeds show a block that the file has lost.
        reveal = self.records.reveal
        seeds = self.file.hint("baseline.plan_seeds") or (reveal.hint("plan_seed.head_blocks", ()) if reveal else ())
        numbers = range(max(_MIN_BLOCKS, len(self.file["baseline.blocks"]), len(seeds)))
        return [read_cells(self.file, f"baseline.blocks.{block}.per_task") for block in numbers]

    @property
    def selection(self) -> Cells:
        return self.blocks[0]

    @property
    def baseline_blocks(self) -> list[Cells]:
        return self.blocks[1:]

    @cached_property
    def kept(self) -> list[int]:
        if lost := self.baseline_blocks[0].keys() - self.selection.keys():
            where = self.file.where("baseline.blocks.0.per_task")
            raise MissingFieldError(f"{where} lacks task {brief(min(lost))}, which the next block grades")
        return era_c_maths.kept_tasks(self.selection, self.file.integers("indices"))

    @cached_property
    def tasks(self) -> list[int]:
        """Those that should be scored."""
        return sample_checks.without_batch(self.kept, sample_checks.batch_tasks(self.records, self.row))

    @cached_property
    def baseline(self) -> Cells:
        return era_c_maths.merge(self.baseline_blocks, self.kept)

    @cached_property
    def candidate(self) -> Cells:
        return read_cells(self.row, "candidate_per_task")

    @property
    def stated_sigma(self) -> float:
        return self.row["evaluated.sigma_run"]

    def judge(self, baseline: Cells, candidate: Cells, sigma: float | None = None) -> Decision:
        """Decide on these cells, with the stated run noise unless another is given."""
        return era_c_maths.decide(
            self.tasks,
            self.selection,
            baseline,
            candidate,
            kept=len(self.kept),
            set_size=max(1, len(self.file["indices"])),
            blocks=len(self.baseline_blocks),
            sigma=self.stated_sigma if sigma is None else sigma,
            thresholds=self.records.thresholds,
        )

    def colour(self, sigma: float | None = None) -> str:
        """The verdict on the published cells."""
        return self.judge(self.baseline, self.candidate, sigma).colour

    def grades(self) -> Grades:
        """With every count of the baseline's blocks, of which the decision needs only some."""
        head = {task: itemised_total([block[task] for block in self.baseline_blocks]) for task in self.baseline}
        scored = pair_up(self.tasks, head, self.candidate)
        weights = {task: era_c_maths.task_weight(self.selection[task]) for task in scored}
        run_variance = era_c_maths.run_variance(self.stated_sigma, len(self.baseline_blocks))
        return Grades(head, self.candidate, weights, math.sqrt(run_variance))


def audit_era_c(records: Records, file: Document, row: Document) -> GateAudit:
    """Recompute the turn that has `row` in the round's `file`."""
    turn = _RoundTurn(records, file, row)
    decision = Attempt(lambda: turn.judge(turn.baseline, turn.candidate))
    checks = [
        sample_checks.check_commitment(records, file, seed_path="seed", ids_path="indices"),
        sample_checks.check_draw(records, file, seed_path="seed", ids_path="indices"),
        _check_plan_seeds(turn),
        _check_cells(turn),
        _check_baseline(turn),
        sample_checks.check_batch(records, batch_file=row, sample_file=file, ids_path="indices"),
        sample_checks.check_coverage(
            tasks=Attempt(lambda: turn.tasks),
            head=Attempt(lambda: turn.baseline),
            candidate=Attempt(lambda: turn.candidate),
            judge=turn.judge,
            gradable=lambda: file.integers("indices"),
        ),
        _check_sigma(turn),
        sample_checks.check_decision(records, decision),
        check_agreement(records),
    ]
    audit = sample_checks.conclude("C", records, checks, decision, turn.grades)
    if decision.error or turn.colour(sigma=0.0) == decision().colour:
        return audit
    note = f"Without the run-noise term of {turn.stated_sigma:g} it would be GREEN."
    return replace(audit, summary=[*audit.summary, note])


@check("gate.plan_seed")
def _check_plan_seeds(found: Findings, turn: _RoundTurn) -> str:
    file = turn.file
    seeds = [draws.block_seed(file["seed"], block) for block in range(len(turn.blocks))]
    where = file.where("round_id") + " suffix"
    found.equal(where, draws.round_suffix(file["seed"]), draws.suffix_of(file["round_id"]))
    for block, seed in enumerate(seeds):
        found.field(file, f"baseline.blocks.{block}.plan_seed", seed)
    found.optional(file, "baseline.plan_seeds", seeds)
    found.field(turn.row, "plan_seed", seeds[_CANDIDATE_SEED_BLOCK])

    reveal = turn.records.reveal
    if reveal:
        found.field(reveal, "plan_seed.head_blocks", seeds)
        found.field(reveal, "plan_seed.candidate", seeds[_CANDIDATE_SEED_BLOCK])
        found.field(reveal, "sample_seed", file["seed"])
        found.equal(reveal.where("sample_indices"), file.integers("indices"), reveal.integers("sample_indices"))
        found.field(reveal, "pool", file["pool"])
    return f"the seeds of the round and its {len(seeds)} blocks follow from the set's"


@check("gate.cells")
def _check_cells(found: Findings, turn: _RoundTurn) -> str:
    tables = []
    for number, cells in enumerate(turn.blocks):
        block = turn.file.part(f"baseline.blocks.{number}")
        tables.append(CellTable(block.where("per_task"), cells, block.get("k")))
    tables.append(CellTable(turn.row.where("candidate_per_task"), turn.candidate, turn.row.get("k")))

    reveal = turn.records.reveal
    if reveal:
        for path in ("head_per_task", "candidate_per_task"):
            tables.append(CellTable(reveal.where(path), read_cells(reveal, path)))
    return inspect_cells(found, tables)


@check("gate.baseline")
def _check_baseline(found: Findings, turn: _RoundTurn) -> str:
    """The kept tasks and the baseline follow from the blocks, wherever they are repeated."""
    records = turn.records
    file = turn.file
    if file.has("baseline.kept"):
        found.equal(file.where("baseline.kept"), turn.kept, file.integers("baseline.kept"))
    # sample_size counts the kept tasks, but the size of the whole set is let pass too.
    if records.first("sample_size") != len(file["indices"]):
        records.require_equal(found, {"sample_size": len(turn.kept)})

    if file.get("baseline.merged_per_task") is not None:
        _require_same_cells(found, file, "baseline.merged_per_task", turn.baseline)
    if records.reveal:
        _require_same_cells(found, records.reveal, "head_per_task", turn.baseline)
        _require_same_cells(found, records.reveal, "candidate_per_task", turn.candidate)

    ungraded = [task for task in file.integers("indices") if str(task) not in turn.selection]
    if ungraded and _could_flip(turn, ungraded):
        missing = count(len(ungraded), "task")
        found.note(Basis.ODDITY, f"{missing} missing from block 0 are enough to flip the decision")
    return f"block 0 keeps {count(len(turn.kept), 'task')}, and the other blocks sum to the baseline"


def _require_same_cells(found: Findings, document: Document, path: str, expected: Cells) -> None:
    stated = read_cells(document, path)
    for task in sorted(expected.keys() | stated.keys()):
        where = document.where(f"{path}.{brief(task)}") + " [n, c, b]"
        basis = Basis.RECORD if task in expected and task in stated else Basis.UNREAD
        found.equal(where, _counts(expected.get(task)), _counts(stated.get(task)), basis=basis)


def _counts(cell: Cell | None) -> list[int] | None:
    return None if cell is None else [cell.n, cell.c, cell.b]


def _could_flip(turn: _RoundTurn, ungraded: list[int]) -> bool:
    """Whether the verdict would change, had each of these been kept and gone wholly against it."""

    def graded_with(correct: int) -> Cells:
        return {str(task): Cell(n=_SAMPLES_PER_BLOCK, c=correct, b=0) for task in ungraded}

    colour = turn.colour()
    all_right = graded_with(correct=_SAMPLES_PER_BLOCK)
    all_wrong = graded_with(correct=0)
    half_right = graded_with(correct=_SAMPLES_PER_BLOCK // 2)

    filled = _RoundTurn(turn.records, turn.file, turn.row)
    filled.blocks = [turn.selection | half_right, *turn.baseline_blocks]
    if colour == "green":
        decision = filled.judge(turn.baseline | all_right, turn.candidate | all_wrong)
    else:
        decision = filled.judge(turn.baseline | all_wrong, turn.candidate | all_right)
    return decision.colour != colour


@check("gate.sigma", advice=True)
def _check_sigma(found: Findings, turn: _RoundTurn) -> str:
    """The stated run noise is the blocks' own, or a floor above it. A difference never accuses."""
    stated = turn.stated_sigma
    where = turn.row.where("evaluated.sigma_run")
    measured = era_c_maths.run_sigma(turn.selection, turn.baseline_blocks, turn.kept)
    floor = turn.file.get("sigma_run.floor")

    known_floor = _floor_in_our_table(turn.records)
    if known_floor is not None:
        if floor is None:
            floor = known_floor
        if stated < known_floor:
            found.note(
                Basis.INFERENCE, f"{where} is {stated:g}, under the floor of {known_floor:g} in {real_run.TABLE}"
            )

    def warn_that_it_decides(what: str) -> None:
        found.note(Basis.ODDITY, f"{where} is {stated:g}, {what} that decides; the blocks give {measured:.4g}")

    pooled = turn.file.get("sigma_run.value")
    if pooled is not None:
        found.equal(where, pooled, stated, TOLERANCE, basis=Basis.INFERENCE)
        if turn.colour(stated) != turn.colour(measured):
            warn_that_it_decides("a pooled value")
        raise nothing_to_check("the run noise is pooled over rounds that are not revealed")

    # Where no floor is known, the stated value may itself be one.
    expected = max(measured, stated if floor is None else floor)
    colours = {turn.colour(stated), turn.colour(expected)}
    basis = Basis.INFERENCE if len(colours) > 1 else Basis.ODDITY
    found.equal(where, expected, stated, _SIGMA_TOLERANCE, basis)
    if floor is None and turn.colour(measured) not in colours:
        warn_that_it_decides("a self-declared floor")

    detail = f"the blocks give a run noise of {measured:.4g}"
    if stated > measured:
        detail += f", under the floor of {stated:g}"
    return detail


def _floor_in_our_table(records: Records) -> float | None:
    if not records.is_real_run:
        return None
    return real_run.values_at(records.epoch).get("sigma_floor")
