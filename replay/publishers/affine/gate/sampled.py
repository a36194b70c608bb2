"""Eras A and B: a committed sample, graded on both sides and judged by the plain paired test."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from replay import explain
from replay.document import Document
from replay.errors import UnknownRecipeError
from replay.findings import Attempt, CannotRunError, Findings, check
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import draws, rounds
from replay.publishers.affine.gate.cells import Cell, Cells, read_cells
from replay.publishers.affine.gate.records import GateAudit, Records, agreement, check_cells, committed_beforehand
from replay.publishers.affine.gate.scoring import Decision, decide, pair_up
from replay.report import Check
from replay.wording import brief, count, join_truncated

SCOPE = "the arithmetic holds; the grades are the publisher's claim"
NOT_CHECKED = (
    "the grades: the gate's answers are never published, so nobody can regrade them",
    "that the seed was random: it is the publisher's own",
)


def audit_sampled(records: Records, reveal: Document) -> GateAudit:
    if reveal.get("version", draws.VERSION) != draws.VERSION:
        raise UnknownRecipeError(f"{reveal.where('version')} is {brief(reveal['version'])!r}, a gate not implemented")
    head = Attempt(lambda: read_cells(reveal, "head_per_task"))
    candidate = Attempt(lambda: read_cells(reveal, "candidate_per_task"))
    tasks = Attempt(lambda: without(reveal.integers("sample_indices"), reveal.integers("batch_tasks")))

    def judge(head_cells: Cells, candidate_cells: Cells) -> Decision:
        return decide(tasks(), head_cells, candidate_cells, records.thresholds)

    decision = Attempt(lambda: judge(head(), candidate()))
    checks = [
        *seed_checks(records, reveal),
        _plan_seed(reveal),
        _cells(reveal, head, candidate),
        batch_exclusion(records, reveal, reveal, "sample_indices"),
        coverage(tasks, head, candidate, judge, lambda: reveal.integers("sample_indices") + reveal["batch_tasks"]),
        recomputed(records, decision),
        agreement(records),
    ]
    return concluded("B" if reveal.get("standing_id") else "A", records, checks, decision)


def seed_checks(records: Records, reveal: Document) -> list[Check]:
    return [each(records, reveal, "sample_seed", "sample_indices") for each in (commitment, draw)]


def concluded(era: str, records: Records, checks: list[Check], decision: Attempt[Decision]) -> GateAudit:
    if decision.error:
        return GateAudit(checks, SCOPE, [], {"decision": records.first("decision"), "z": None, "era": era}, NOT_CHECKED)
    colour, figures, thresholds = decision().colour, decision().figures, records.thresholds
    summary = explain.explain(colour, figures, thresholds)
    section = explain.section(era, colour, figures, thresholds, decision().differences)
    return GateAudit(checks, SCOPE, summary, section | {"published_decision": records.first("decision")}, NOT_CHECKED)


def batch_tasks(records: Records, file: Document) -> list[int]:
    may_be_null = records.epoch >= real_run.BATCH_KEPT_FROM_EPOCH or (records.turn and records.turn.is_free_file)
    return [] if may_be_null and file.get("batch_tasks") is None else file.integers("batch_tasks")


def without(sample: Sequence[int], batch: Sequence[int]) -> list[int]:
    trained = set(batch)
    return [task for task in sample if task not in trained]


@check("gate.commitment")
def commitment(found: Findings, records: Records, file: Document, seed: str, ids: str) -> str:
    expected = draws.commitment(file[seed], file.integers(ids))
    records.needed("commitment")
    records.hold(found, {"commitment": expected})
    found.optional(file, "commitment_recomputed", expected)
    timing = committed_beforehand(found, records, expected)
    return f"the seed and ids give the commitment in {count(records.sources('commitment'), 'file')}; {timing}"


@check("gate.draw")
def draw(found: Findings, records: Records, file: Document, seed: str, ids: str) -> str:
    sample, pool = file.integers(ids), file["pool"]
    if not isinstance(pool, int):
        raise file.malformed("pool", pool, "a number of tasks")
    found.equal(file.where(ids), draws.draw(file[seed], pool, len(sample)), sample)
    # In a round, a decision's sample_size counts only the kept tasks.
    in_round = records.round is not None or rounds.is_of_a_round(file)
    records.hold(found, dict.fromkeys(["set_size"] if in_round else ["set_size", "sample_size"], len(sample)))
    return f"the seed draws these {len(sample):,} of {pool:,} tasks"


@check("gate.plan_seed")
def _plan_seed(found: Findings, reveal: Document) -> str:
    seed = reveal["sample_seed"]
    if standing := reveal.get("standing_id"):
        found.equal(reveal.where("standing_id") + " suffix", draws.standing_suffix(seed), standing.rpartition("-")[2])
    if reveal.get("seeded") is False:
        found.warnings.append(f"{reveal.where('seeded')} is false: the two sides did not share their sampling seeds")
        found.optional(reveal, "plan_seed", draws.plan_seed(seed))
    else:
        found.field(reveal, "plan_seed", draws.plan_seed(seed))
    return "the sampling plan's seed follows from the sample's"


@check("gate.cells")
def _cells(found: Findings, reveal: Document, head: Attempt[Cells], candidate: Attempt[Cells]) -> str:
    tables = (("head_per_task", head()), ("candidate_per_task", candidate()))
    return check_cells(found, [(reveal.where(path), cells, reveal.get("k")) for path, cells in tables])


@check("gate.batch")
def batch_exclusion(found: Findings, records: Records, file: Document, drawn: Document, ids: str) -> str:
    batch, sample, turn = batch_tasks(records, file), drawn.integers(ids), records.turn
    overlap = len(sample) - len(without(sample, batch))
    if records.reveal:
        found.optional(records.reveal, "evaluated_tasks", without(sample, batch))
        found.equal(records.reveal.where("batch_tasks"), sorted(batch), sorted(batch_tasks(records, records.reveal)))
    if records.round is None:
        records.hold(found, {"batch_overlap": overlap})
    if turn is None:
        reason = "there is no turn.json to compare the batch list with"
        raise CannotRunError(reason, excused=records.publisher is None)
    if turn.is_free_file or (not batch and records.epoch >= real_run.BATCH_KEPT_FROM_EPOCH):
        found.equal(file.where("batch_tasks"), [], batch)
        return "no task is taken out of the sample, as is the rule since free files began"
    found.equal(file.where("batch_tasks"), sorted(turn["task_indices"]), sorted(batch))
    records.hold(found, {"batch_tasks": len(batch)})
    return f"the batch is the turn's, and its {count(overlap, 'task')} in the sample did not count"


@check("gate.coverage")
def coverage(
    found: Findings,
    tasks: Attempt[list[int]],
    head: Attempt[Cells],
    candidate: Attempt[Cells],
    judge: Callable[[Cells, Cells], Decision],
    drawn: Callable[[], list[int]],
) -> str:
    if strangers := sorted((head().keys() | candidate().keys()) - set(map(str, drawn()))):
        found.doubts.append(f"there are grades for tasks that were not drawn: {join_truncated(map(brief, strangers))}")
    paired = pair_up(tasks(), head(), candidate())
    missing = len(tasks()) - len(paired)
    errors = sum((h.x or 0) + (x.x or 0) for h, x in paired.values())
    colour = judge(head(), candidate()).colour
    gaps = f"{count(missing, 'unpaired task')} and {count(errors, 'grader error')}"
    if missing or errors:
        is_green = colour == "green"
        if judge(_filled(head(), tasks(), is_green), _filled(candidate(), tasks(), not is_green)).colour != colour:
            found.warnings.append(f"{gaps} are enough to flip the decision, had they gone the other way")
    return f"{len(paired):,} of {len(tasks()):,} tasks are paired; {gaps} could not flip the decision"


def _filled(cells: Cells, tasks: Sequence[int], favoured: bool) -> Cells:
    """One side at its best or its worst: every gap and grader error goes its way, or none does."""
    samples = max((cell.n for cell in cells.values()), default=0) or 1
    filled = {}
    for task in map(str, tasks):
        cell = cells.get(task)
        if cell is None or not cell.n:
            filled[task] = Cell(samples, samples, 0) if favoured else Cell(samples, 0, samples)
        else:
            filled[task] = replace(cell, c=cell.c + (cell.x or 0)) if favoured else cell
    return filled


@check("gate.decision")
def recomputed(found: Findings, records: Records, decision: Attempt[Decision]) -> str:
    records.hold(found, decision().figures)
    records.needed("decision")
    if any(claim.was_not_judged for claim in records.claims) and records.first("decision") == "red":
        found.doubts.append(f"RED without a judgement: {brief(records.first('reasons'), 200)}")
    else:
        records.hold(found, {"decision": decision().colour}, None if records.states_thresholds else found.doubts)
        if not found.failures and not found.doubts:
            # The wording of a reason may change without the rule changing.
            records.hold(found, {"reasons": decision().reasons}, found.warnings if decision().reasons else None)
    return f"the cells give {decision().colour.upper()} with z = {decision().figures['z']:.4f}, as published"
