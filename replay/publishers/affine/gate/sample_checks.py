"""The checks that eras A to C share, since each draws a committed sample and publishes every cell.

A reveal and a round's file keep the seed and the ids under different keys, so these checks are told
the paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from replay import explain
from replay.document import Document
from replay.findings import Attempt, Findings, check
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import draws
from replay.publishers.affine.gate.cells import Cell, Cells
from replay.publishers.affine.gate.records import MAIN_CHECKS, GateAudit, Records, compare_early_commitments, scope_of
from replay.publishers.affine.gate.scoring import Decision, Grades, pair_up
from replay.trust import Basis, CannotRunError, Check, nothing_to_check
from replay.wording import brief, count, join_truncated

CAVEAT = "the grades are the publisher's claim"
NOT_CHECKED = (
    "the grades: the gate's answers are never published, so nobody can regrade them",
    "that the seed was random: it is the publisher's own",
)


def batch_tasks(records: Records, file: Document) -> list[int]:
    """The trained tasks that the gate leaves out. The list may be null once none is left out."""
    is_free_file = records.turn is not None and records.turn.is_free_file
    may_be_null = records.epoch >= real_run.BATCH_KEPT_FROM_EPOCH or is_free_file
    if may_be_null and not file.has("batch_tasks"):
        return []
    return file.integers("batch_tasks")


def without_batch(sample: Sequence[int], batch: Sequence[int]) -> list[int]:
    """The tasks of the sample that the candidate was not trained on, in order."""
    trained = set(batch)
    return [task for task in sample if task not in trained]


def reveal_seed_checks(records: Records, reveal: Document) -> list[Check]:
    """The commitment and the draw of a reveal. Neither needs any grades."""
    return [
        check_commitment(records, reveal, seed_path="sample_seed", ids_path="sample_indices"),
        check_draw(records, reveal, seed_path="sample_seed", ids_path="sample_indices"),
    ]


@check("gate.commitment")
def check_commitment(found: Findings, records: Records, file: Document, *, seed_path: str, ids_path: str) -> str:
    """The revealed seed and ids are the ones that were committed to."""
    expected = draws.commitment(file[seed_path], file.integers(ids_path))
    records.required("commitment")
    records.require_equal(found, {"commitment": expected})
    found.optional(file, "commitment_recomputed", expected)
    timing = compare_early_commitments(found, records, expected)
    files = count(records.count_files_stating("commitment"), "file")
    return f"the seed and ids give the commitment in {files}; {timing}"


@check("gate.draw")
def check_draw(found: Findings, records: Records, file: Document, *, seed_path: str, ids_path: str) -> str:
    """The seed draws the revealed ids, and every file states their number."""
    sample = file.integers(ids_path)
    pool = file["pool"]
    if not isinstance(pool, int):
        raise file.malformed("pool", pool, "a number of tasks")
    found.equal(file.where(ids_path), draws.draw(file[seed_path], pool, len(sample)), sample)

    records.require_equal(found, {"set_size": len(sample)})
    # In a round, a decision's sample_size counts only the kept tasks.
    if records.round is None and not records.is_of_a_round:
        records.require_equal(found, {"sample_size": len(sample)})
    return f"the seed draws these {len(sample):,} of {pool:,} tasks"


@check("gate.batch")
def check_batch(
    found: Findings,
    records: Records,
    *,
    batch_file: Document,
    sample_file: Document,
    ids_path: str,
) -> str:
    """The tasks left out of the sample are exactly those that the turn trained on."""
    batch = batch_tasks(records, batch_file)
    sample = sample_file.integers(ids_path)
    evaluated = without_batch(sample, batch)
    overlap = len(sample) - len(evaluated)

    reveal = records.reveal
    if reveal:
        if reveal.has("evaluated_tasks"):
            found.equal(reveal.where("evaluated_tasks"), evaluated, reveal.integers("evaluated_tasks"))
        found.equal(reveal.where("batch_tasks"), sorted(batch), sorted(batch_tasks(records, reveal)))
    if records.round is None:
        records.require_equal(found, {"batch_overlap": overlap})

    turn = records.turn
    if turn is None:
        reason = "there is no turn.json to compare the batch list with"
        raise nothing_to_check(reason) if records.publisher is None else CannotRunError(reason)
    if turn.is_free_file or (not batch and records.epoch >= real_run.BATCH_KEPT_FROM_EPOCH):
        found.equal(batch_file.where("batch_tasks"), [], batch)
        return "no task is taken out of the sample, as is the rule since free files began"
    found.equal(batch_file.where("batch_tasks"), sorted(turn["task_indices"]), sorted(batch))
    records.require_equal(found, {"batch_tasks": len(batch)})
    return f"the batch is the turn's, and its {count(overlap, 'task')} in the sample did not count"


@check("gate.coverage", advice=True)
def check_coverage(
    found: Findings,
    tasks: Attempt[list[int]],
    head: Attempt[Cells],
    candidate: Attempt[Cells],
    judge: Callable[[Cells, Cells], Decision],
    gradable: Callable[[], list[int]],
) -> str:
    """Unpaired tasks and grader errors could not have changed the verdict.

    `tasks` are those that should be scored, and `gradable` all that may have a cell. `judge` decides
    from the head's cells and the candidate's.
    """
    graded = head().keys() | candidate().keys()
    undrawn = sorted(graded - {str(task) for task in gradable()})
    if undrawn:
        shown = join_truncated(brief(task) for task in undrawn)
        found.note(Basis.UNEXPLAINED, f"there are grades for tasks that were not drawn: {shown}")

    pairs = pair_up(tasks(), head(), candidate())
    unpaired = len(tasks()) - len(pairs)
    errors = sum(pair.head.grader_errors + pair.candidate.grader_errors for pair in pairs.values())
    colour = judge(head(), candidate()).colour
    gaps = f"{count(unpaired, 'unpaired task')} and {count(errors, 'grader error')}"
    if unpaired or errors:
        against_verdict = judge(
            _fill_gaps(head(), tasks(), favoured=colour == "green"),
            _fill_gaps(candidate(), tasks(), favoured=colour != "green"),
        )
        if against_verdict.colour != colour:
            found.note(Basis.ODDITY, f"{gaps} are enough to flip the decision, had they gone the other way")
    return f"{len(pairs):,} of {len(tasks()):,} tasks are paired; {gaps} could not flip the decision"


def _fill_gaps(cells: Cells, tasks: Sequence[int], *, favoured: bool) -> Cells:
    """One side at its best or its worst: every gap and grader error goes its way, or none does."""
    samples = max((cell.n for cell in cells.values()), default=0) or 1
    all_correct = Cell(n=samples, c=samples, b=0)
    all_capped = Cell(n=samples, c=0, b=samples)
    filled = {}
    for task in map(str, tasks):
        cell = cells.get(task)
        if cell is None or not cell.n:
            filled[task] = all_correct if favoured else all_capped
        elif favoured:
            filled[task] = replace(cell, c=cell.c + cell.grader_errors)
        else:
            filled[task] = cell
    return filled


@check("gate.decision")
def check_decision(found: Findings, records: Records, decision: Attempt[Decision]) -> str:
    """The cells give the published figures, verdict and reasons."""
    ours = decision()
    scored = records.source_of("n")
    if scored and ours.figures["n"] < scored.get("n") and ours.unpaired:
        raise CannotRunError(f"{scored.where('n')} is {scored.get('n'):,}, but only {ours.figures['n']:,} have cells")
    for name, figure in sorted(ours.figures.items(), key=lambda item: item[0] != "z"):
        records.require_equal(found, {name: figure}, Basis.UNREAD if name in ours.unsure else None)
    published = records.required("decision")

    if records.was_not_judged and published == "red":
        reasons = brief(records.first("reasons"), limit=200)
        found.note(Basis.UNEXPLAINED, f"RED without a judgement: {reasons}")
    else:
        basis = Basis.INFERENCE if records.verdict_basis is Basis.INFERENCE else None
        of_verdict = Findings()
        records.require_equal(of_verdict, {"decision": ours.colour}, basis)
        # Only the first few findings are shown, and a wrong verdict matters more than the figures behind it.
        found.all = [*of_verdict.all[:1], *found.all, *of_verdict.all[1:]]
        if ours.colour == published:
            # The wording of a reason may change without the rule changing.
            records.require_equal(found, {"reasons": ours.reasons}, Basis.ODDITY if ours.reasons else None)
    return f"the cells give {ours.colour.upper()} with z = {ours.figures['z']:.4f}, as published"


def conclude(
    era: str, records: Records, checks: list[Check], decision: Attempt[Decision], grades: Callable[[], Grades]
) -> GateAudit:
    """Join the checks with an explanation of our decision, if one could be computed."""
    published = records.first("decision")
    scope = scope_of("the arithmetic", checks, MAIN_CHECKS, CAVEAT)
    if decision.error:
        return GateAudit(checks, scope, [], {"decision": published, "z": None, "era": era}, NOT_CHECKED)
    ours = decision()
    figures = ours.figures | {"h_cap_rate": ours.head_cap_rate}
    summary = explain.explain(ours.colour, figures, records.thresholds)
    section = explain.section(era, ours.colour, figures, records.thresholds, ours.differences)
    # A reveal comes after the decision that the miner was paid by.
    acted_on = (claim.get("decision") for claim in records.claims if claim.document is not records.reveal)
    section["published_decision"] = next(filter(None, acted_on), published)
    return GateAudit(checks, scope, summary, section, NOT_CHECKED, ours, grades())
