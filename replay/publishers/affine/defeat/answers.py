"""How a candidate's answers changed: from the gate's cells if they are public, or else from its stated figures."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from replay.explain.figures import number, rate, whole
from replay.explain.noise import CORRECT, Change, Kind, Tally, change_of_totals, paired_change, summed
from replay.publishers.affine.gate.cells import Cell, Cells
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.gate.scoring import Grades
from replay.wording import brief

MAX_ENVIRONMENTS = 8
"""Our limit on rows. The real pool has two."""
_LONGEST_NAME = 24

_GRADES: dict[str, Callable[[Cell], int | None]] = {
    CORRECT: lambda cell: cell.c,
    "wrong": lambda cell: cell.w,
    "unresolved": lambda cell: cell.u,
    "capped": lambda cell: cell.b,
    "errored": lambda cell: cell.x,
}
"""A capped answer is also an unresolved or an errored one."""


def changes_in_cells(grades: Grades) -> list[Change]:
    """For each grade that every scored cell counts. Rates are of the scored tasks, and counts of all the cells."""
    changes = []
    for measure, count_of in _GRADES.items():
        head, candidate = _tallies(grades.head, count_of), _tallies(grades.candidate, count_of)
        if not grades.weights or not grades.weights.keys() <= head.keys() & candidate.keys():
            continue
        change = paired_change(
            Kind.ANSWERS,
            measure,
            [head[task] for task in grades.weights],
            [candidate[task] for task in grades.weights],
            list(grades.weights.values()),
            grades.run_noise,
        )
        if measure != "errored" or change.head or change.candidate:
            counts = summed(list(head.values())), summed(list(candidate.values()))
            changes.append(replace(change, head_count=counts[0], candidate_count=counts[1]))
    return changes


def _tallies(cells: Cells, count_of: Callable[[Cell], int | None]) -> dict[str, Tally]:
    return {task: Tally(hits, cell.n) for task, cell in cells.items() if (hits := count_of(cell)) is not None}


def stated_gain(records: Records) -> tuple[float | None, float | None]:
    """The gain and its standard error. Where no error is stated, it is the one that z implies."""
    gains = (number(records.first(name), -1, 1) for name in ("gain", "delta"))
    gain = next((each for each in gains if each is not None), None)
    head, candidate = rate(records.first("h_pass")), rate(records.first("c_pass"))
    # In a round the gain is weighted, and the pass rates need not be.
    if gain is None and head is not None and candidate is not None and not records.is_of_a_round:
        gain = candidate - head
    se = rate(records.first("se"))
    z = number(records.first("z"))
    if se is None and gain and z:
        se = rate(gain / z)
    return gain, se or None


def stated_changes(records: Records) -> list[Change]:
    """The gain, and the capped answers if both sides' totals are stated."""
    changes = []
    tasks = whole(records.first("n"))
    gain, se = stated_gain(records)
    if gain is not None:
        head, candidate = rate(records.first("h_pass")), rate(records.first("c_pass"))
        changes.append(Change(Kind.ANSWERS, CORRECT, gain, se, tasks, head, candidate))
    head_capped, candidate_capped = _capped(records, "h"), _capped(records, "c")
    if head_capped and candidate_capped:
        changes.append(change_of_totals("capped", head_capped, candidate_capped, tasks))
    return changes


def _capped(records: Records, side: str) -> Tally | None:
    hits, answers = whole(records.first(f"{side}_cap_hits")), whole(records.first(f"{side}_rollouts"))
    return Tally(hits, answers) if hits is not None and answers and hits <= answers else None


def changes_by_environment(records: Records) -> list[Change]:
    """As the publisher states them, with the run noise added. One environment alone would repeat the gain."""
    parts = (claim.document.part("evaluated") for claim in records.claims)
    stated = next((part for part in parts if isinstance(part.hint("per_env"), dict)), None)
    if stated is None or len(stated["per_env"]) < 2:
        return []
    run_noise = max(rate(stated.hint(key)) or 0.0 for key in ("se_run", "sigma_run_floor"))
    environments = list(stated["per_env"].items())[:MAX_ENVIRONMENTS]
    changes = (_environment(name, figures, run_noise) for name, figures in environments if isinstance(figures, dict))
    return [change for change in changes if change]


def _environment(name: str, figures: dict[str, Any], run_noise: float) -> Change | None:
    gain, se = number(figures.get("gain"), -1, 1), rate(figures.get("se"))
    if gain is None:
        return None
    return Change(
        Kind.ENVIRONMENT,
        brief(name, _LONGEST_NAME),
        gain,
        se=math.hypot(se, run_noise) if se else None,
        tasks=whole(figures.get("n")),
        head=rate(figures.get("h_pass")),
        candidate=rate(figures.get("c_pass")),
    )
