"""Eras A and B: a committed sample, graded on both sides and judged by the plain paired test.

Era A draws a sample for each epoch, and era B keeps a standing sample for many. The maths is the
same, and one reveal holds all that is needed to recompute it.
"""

from collections.abc import Sequence

from replay.document import Document
from replay.errors import UnknownRecipeError
from replay.findings import Attempt, Findings, check
from replay.paired import Thresholds, paired_z, plain_sum
from replay.publishers.affine.gate import draws, sample_checks
from replay.publishers.affine.gate.cells import Cells, cap_rate, read_cells
from replay.publishers.affine.gate.records import CellTable, GateAudit, Records, check_agreement, inspect_cells
from replay.publishers.affine.gate.scoring import Decision, Grades, pair_up, pass_figures
from replay.trust import Basis
from replay.wording import brief


def decide(tasks: Sequence[int], head: Cells, candidate: Cells, thresholds: Thresholds) -> Decision:
    """The plain paired test. `tasks` are the sample without the batch, in the sample's order."""
    pairs = list(pair_up(tasks, head, candidate).values())
    differences = [pair.difference for pair in pairs]
    z = paired_z(differences)
    capped = cap_rate([pair.candidate for pair in pairs])

    # The publisher subtracts two sums, which rounds differently from summing the differences.
    head_sum = plain_sum(pair.head.rate for pair in pairs)
    candidate_sum = plain_sum(pair.candidate.rate for pair in pairs)
    delta = (candidate_sum - head_sum) / len(pairs) if pairs else None

    figures = {**pass_figures(pairs), "delta": delta, "z": z, "c_cap_rate": capped}
    reasons = [
        *thresholds.count_reason("insufficient_paired_tasks", len(pairs)),
        *thresholds.z_reason("paired_z", z),
        *thresholds.cap_reason(capped),
    ]
    head_capped = cap_rate([pair.head for pair in pairs])
    return Decision(figures, reasons, differences, unpaired=len(tasks) - len(pairs), head_cap_rate=head_capped)


def audit_eras_a_b(records: Records, reveal: Document) -> GateAudit:
    """Recompute a decision from its reveal. Raises UnknownRecipeError for another version."""
    version = reveal.get("version", draws.VERSION)
    if version != draws.VERSION:
        raise UnknownRecipeError(f"{reveal.where('version')} is {brief(version)!r}, a gate not implemented")

    def sample_without_batch() -> list[int]:
        sample = reveal.integers("sample_indices")
        return sample_checks.without_batch(sample, reveal.integers("batch_tasks"))

    def sample_and_batch() -> list[int]:
        return reveal.integers("sample_indices") + reveal["batch_tasks"]

    tasks = Attempt(sample_without_batch)
    head = Attempt(lambda: read_cells(reveal, "head_per_task"))
    candidate = Attempt(lambda: read_cells(reveal, "candidate_per_task"))

    def judge(head_cells: Cells, candidate_cells: Cells) -> Decision:
        return decide(tasks(), head_cells, candidate_cells, records.thresholds)

    decision = Attempt(lambda: judge(head(), candidate()))
    checks = [
        *sample_checks.reveal_seed_checks(records, reveal),
        _check_plan_seed(reveal),
        _check_cells(reveal, head, candidate),
        sample_checks.check_batch(records, batch_file=reveal, sample_file=reveal, ids_path="sample_indices"),
        sample_checks.check_coverage(tasks, head, candidate, judge, gradable=sample_and_batch),
        sample_checks.check_decision(records, decision),
        check_agreement(records),
    ]
    era = "B" if reveal.has("standing_id") else "A"

    def grades() -> Grades:
        return Grades(head(), candidate(), dict.fromkeys(pair_up(tasks(), head(), candidate()), 1.0))

    return sample_checks.conclude(era, records, checks, decision, grades)


@check("gate.plan_seed")
def _check_plan_seed(found: Findings, reveal: Document) -> str:
    seed = reveal["sample_seed"]
    standing_id = reveal.get("standing_id")
    if standing_id:
        where = reveal.where("standing_id") + " suffix"
        found.equal(where, draws.standing_suffix(seed), draws.suffix_of(standing_id))

    if reveal.get("seeded") is False:
        found.note(Basis.ODDITY, f"{reveal.where('seeded')} is false: the two sides did not share their sampling seeds")
        found.optional(reveal, "plan_seed", draws.plan_seed(seed))
    else:
        found.field(reveal, "plan_seed", draws.plan_seed(seed))
    return "the sampling plan's seed follows from the sample's"


@check("gate.cells")
def _check_cells(found: Findings, reveal: Document, head: Attempt[Cells], candidate: Attempt[Cells]) -> str:
    samples = reveal.get("k")
    tables = [
        CellTable(reveal.where("head_per_task"), head(), samples),
        CellTable(reveal.where("candidate_per_task"), candidate(), samples),
    ]
    return inspect_cells(found, tables)
