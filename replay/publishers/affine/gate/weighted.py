"""Gate era C: tasks that the head sometimes solves, each weighted by the inverse of its variance."""

import math
import statistics
from collections.abc import Iterable, Sequence

from replay.paired import Thresholds, plain_sum
from replay.publishers.affine.gate.cells import Cell, Cells, cap_rate
from replay.publishers.affine.gate.scoring import Decision, pair_up, pass_figures


def kept_tasks(selection: Cells, sample: Iterable[int]) -> list[int]:
    return [task for task in sample if (cell := selection.get(str(task))) and 0 < cell.c < cell.n]


def task_weight(cell: Cell) -> float:
    q = (cell.c + 1) / (cell.n + 2)
    return 1 / (q * (1 - q))


def _total(cells: Sequence[Cell]) -> Cell:
    return Cell(sum(cell.n for cell in cells), sum(cell.c for cell in cells), sum(cell.b for cell in cells))


def merge(blocks: Sequence[Cells], tasks: Iterable[int]) -> Cells:
    """The baseline. A task that any block lacks is dropped."""
    present = (task for task in map(str, tasks) if blocks and all(task in block for block in blocks))
    return {task: _total([block[task] for block in blocks]) for task in present}


def run_sigma(selection: Cells, blocks: Sequence[Cells], kept: Iterable[int]) -> float:
    """How much the head's score varies between runs beyond what sampling explains, before any floor."""
    tasks = [task for task in map(str, kept) if all(task in block and block[task].n for block in blocks)]
    if len(blocks) < 2 or not tasks:
        return 0.0
    weights = [task_weight(selection[task]) for task in tasks]
    total, means, variances = plain_sum(weights), [], []
    for block in blocks:
        pairs = [(w, block[task]) for w, task in zip(weights, tasks, strict=True)]
        means.append(plain_sum(w * cell.rate for w, cell in pairs) / total)
        variances.append(plain_sum(w * w * x.rate * (1 - x.rate) / max(1, x.n - 1) for w, x in pairs) / total**2)
    return math.sqrt(max(0.0, statistics.variance(means) - statistics.fmean(variances)))


def decide(
    tasks: Iterable[int],
    selection: Cells,
    baseline: Cells,
    candidate: Cells,
    *,
    kept: int,
    set_size: int,
    blocks: int,
    sigma: float,
    thresholds: Thresholds,
) -> Decision:
    """`tasks` are the kept ones outside the batch, and `blocks` counts those that make the baseline."""
    paired = pair_up(tasks, baseline, candidate)
    pairs, weights = list(paired.values()), [task_weight(selection[task]) for task in paired]
    differences = [x.rate - h.rate for h, x in pairs]
    terms, total = [w * d for w, d in zip(weights, differences, strict=True)], plain_sum(weights)
    gain = plain_sum(terms) / total if pairs else 0.0
    se_task = math.sqrt(plain_sum(term * term for term in terms)) / total if pairs else 0.0
    se = math.sqrt(se_task**2 + sigma**2 * (1 + 1 / max(1, blocks)))
    z = gain / se if se else 0.0
    whole, before, after = (
        cap_rate(c) for c in (list(selection.values()), [h for h, _ in pairs], [x for _, x in pairs])
    )
    capped = None if whole is None or before is None or after is None else whole + (after - before) * kept / set_size
    figures = pass_figures(pairs) | {"z": z, "gain": gain, "delta": gain, "se": se, "se_task": se_task, "kept": kept}
    figures |= {"c_cap_rate": capped, "c_cap_rate_kept": after, "h_cap_rate_kept": before, "h_cap_rate_set": whole}
    reasons = thresholds.count_reason("insufficient_kept_tasks", len(pairs)) + [f"gain {gain:.5f} <= 0"] * (gain <= 0)
    return Decision(
        figures, reasons + thresholds.z_reason("weighted_z", z) + thresholds.cap_reason(capped), differences
    )
