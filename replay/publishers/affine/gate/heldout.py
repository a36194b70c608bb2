"""Era C: a secret set for each round, a baseline in blocks, and a weighted test with a term for run-to-run noise."""

from dataclasses import dataclass, replace
from functools import cached_property

from replay.document import Document
from replay.findings import Attempt, CannotRunError, Findings, check
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import draws, sampled, weighted
from replay.publishers.affine.gate.cells import Cell, Cells, read_cells
from replay.publishers.affine.gate.records import GateAudit, Records, agreement, check_cells
from replay.publishers.affine.gate.scoring import Decision
from replay.wording import count


@dataclass
class _Round:
    records: Records
    file: Document
    turn: Document

    @cached_property
    def blocks(self) -> list[Cells]:
        numbers = range(max(2, len(self.file["baseline.blocks"])))
        return [read_cells(self.file, f"baseline.blocks.{block}.per_task") for block in numbers]

    @cached_property
    def kept(self) -> list[int]:
        return weighted.kept_tasks(self.blocks[0], self.file.integers("indices"))

    @cached_property
    def tasks(self) -> list[int]:
        return sampled.without(self.kept, sampled.batch_tasks(self.records, self.turn))

    @cached_property
    def baseline(self) -> Cells:
        return weighted.merge(self.blocks[1:], self.kept)

    @cached_property
    def candidate(self) -> Cells:
        return read_cells(self.turn, "candidate_per_task")

    def judge(self, baseline: Cells, candidate: Cells, sigma: float | None = None) -> Decision:
        return weighted.decide(
            self.tasks,
            self.blocks[0],
            baseline,
            candidate,
            kept=len(self.kept),
            set_size=max(1, len(self.file["indices"])),
            blocks=len(self.blocks) - 1,
            sigma=self.turn["evaluated.sigma_run"] if sigma is None else sigma,
            thresholds=self.records.thresholds,
        )


def audit_heldout(records: Records, file: Document, turn: Document) -> GateAudit:
    held = _Round(records, file, turn)
    decision = Attempt(lambda: held.judge(held.baseline, held.candidate))
    inputs = Attempt(lambda: held.tasks), Attempt(lambda: held.baseline), Attempt(lambda: held.candidate)
    checks = [
        sampled.commitment(records, file, "seed", "indices"),
        sampled.draw(records, file, "seed", "indices"),
        _plan_seeds(held),
        _cells(held),
        _baseline(held),
        sampled.batch_exclusion(records, turn, file, "indices"),
        sampled.coverage(*inputs, held.judge, lambda: file.integers("indices")),
        _sigma(held),
        sampled.recomputed(records, decision),
        agreement(records),
    ]
    audit = sampled.concluded("C", records, checks, decision)
    if decision.error or held.judge(held.baseline, held.candidate, 0.0).colour == decision().colour:
        return audit
    sigma = turn["evaluated.sigma_run"]
    return replace(audit, summary=[*audit.summary, f"Without the run-noise term of {sigma:g} it would be GREEN."])


@check("gate.plan_seed")
def _plan_seeds(found: Findings, held: _Round) -> str:
    file, reveal = held.file, held.records.reveal
    seeds = [draws.block_seed(file["seed"], block) for block in range(len(held.blocks))]
    found.equal(
        file.where("round_id") + " suffix", draws.round_suffix(file["seed"]), file["round_id"].rpartition("-")[2]
    )
    for block, seed in enumerate(seeds):
        found.field(file, f"baseline.blocks.{block}.plan_seed", seed)
    found.optional(file, "baseline.plan_seeds", seeds)
    found.field(held.turn, "plan_seed", seeds[1])
    if reveal:
        found.field(reveal, "plan_seed.head_blocks", seeds)
        found.field(reveal, "plan_seed.candidate", seeds[1])
        for ours, theirs in (("seed", "sample_seed"), ("indices", "sample_indices"), ("pool", "pool")):
            found.field(reveal, theirs, file[ours])
    return f"the seeds of the round and its {len(seeds)} blocks follow from the set's"


@check("gate.cells")
def _cells(found: Findings, held: _Round) -> str:
    paths = [f"baseline.blocks.{block}" for block in range(len(held.blocks))]
    tables = [
        (held.file.where(f"{path}.per_task"), cells, held.file.get(f"{path}.k"))
        for path, cells in zip(paths, held.blocks, strict=True)
    ]
    tables.append((held.turn.where("candidate_per_task"), held.candidate, held.turn.get("k")))
    if reveal := held.records.reveal:
        tables += [
            (reveal.where(path), read_cells(reveal, path), None) for path in ("head_per_task", "candidate_per_task")
        ]
    return check_cells(found, tables)


def _same_cells(found: Findings, document: Document, path: str, expected: Cells) -> None:
    stated = read_cells(document, path)
    for task in sorted(expected.keys() | stated.keys()):
        ours, theirs = ([cell.n, cell.c, cell.b] if cell else None for cell in (expected.get(task), stated.get(task)))
        found.equal(document.where(f"{path}.{task}") + " [n, c, b]", ours, theirs)


def _could_flip(held: _Round, ungraded: list[int]) -> bool:
    """Had each been kept, and gone wholly against the verdict."""
    colour, whole = held.judge(held.baseline, held.candidate).colour, _Round(held.records, held.file, held.turn)
    won, lost, kept = (dict.fromkeys(map(str, ungraded), Cell(4, correct, 0)) for correct in (4, 0, 2))
    whole.blocks = [held.blocks[0] | kept, *held.blocks[1:]]
    head, candidate = (won, lost) if colour == "green" else (lost, won)
    return whole.judge(held.baseline | head, held.candidate | candidate).colour != colour


@check("gate.baseline")
def _baseline(found: Findings, held: _Round) -> str:
    found.optional(held.file, "baseline.kept", held.kept)
    if held.records.first("sample_size") != len(held.file["indices"]):
        held.records.hold(found, {"sample_size": len(held.kept)})
    if held.file.get("baseline.merged_per_task") is not None:
        _same_cells(found, held.file, "baseline.merged_per_task", held.baseline)
    if reveal := held.records.reveal:
        _same_cells(found, reveal, "head_per_task", held.baseline)
        _same_cells(found, reveal, "candidate_per_task", held.candidate)
    ungraded = [task for task in held.file.integers("indices") if str(task) not in held.blocks[0]]
    if ungraded and _could_flip(held, ungraded):
        found.warnings.append(f"{count(len(ungraded), 'task')} missing from block 0 are enough to flip the decision")
    return f"block 0 keeps {count(len(held.kept), 'task')}, and the other blocks sum to the baseline"


@check("gate.sigma")
def _sigma(found: Findings, held: _Round) -> str:
    sigma, where = held.turn["evaluated.sigma_run"], held.turn.where("evaluated.sigma_run")
    records, policy = held.records, held.file.part("sigma_run")
    own, floor = weighted.run_sigma(held.blocks[0], held.blocks[1:], held.kept), policy.get("floor")
    if records.is_real_run and (known := real_run.values_at(records.epoch).get("sigma_floor")) is not None:
        floor = known if floor is None else floor
        if sigma < known:
            found.doubts.append(f"{where} is {sigma:g}, under the floor of {known:g} in {real_run.TABLE}")
    if policy.get("value") is not None:
        found.equal(where, policy["value"], sigma, 1e-9, found.doubts)
        if len({held.judge(held.baseline, held.candidate, each).colour for each in (sigma, own)}) > 1:
            found.warnings.append(f"{where} is {sigma:g}, a pooled value that decides; the blocks give {own:.4g}")
        raise CannotRunError("the run noise is pooled over rounds that are not revealed", excused=True)
    expected = max(own, sigma if floor is None else floor)
    colours = {held.judge(held.baseline, held.candidate, each).colour for each in (sigma, expected)}
    found.equal(where, expected, sigma, 1e-6, found.doubts if len(colours) > 1 else found.warnings)
    if floor is None and held.judge(held.baseline, held.candidate, own).colour not in colours:
        found.warnings.append(f"{where} is {sigma:g}, a self-declared floor that decides; the blocks give {own:.4g}")
    return f"the blocks give a run noise of {own:.4g}" + (f", under the floor of {sigma:g}" if sigma > own else "")
