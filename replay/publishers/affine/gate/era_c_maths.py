"""Era C's test: tasks that the head sometimes solves, each weighted by the inverse of its variance.

The head is sampled in blocks. Block 0, the selection, picks the tasks to keep and sets their
weights. The later blocks sum to the baseline that a candidate is paired with, and their spread
measures the run noise, sigma.
"""

import math
import statistics
from collections.abc import Iterable, Sequence

from replay.paired import Thresholds, plain_sum
from replay.publishers.affine.gate.cells import Cell, Cells, cap_rate, total
from replay.publishers.affine.gate.scoring import Decision, Pair, pair_up, pass_figures


def kept_tasks(selection: Cells, sample: Iterable[int]) -> list[int]:
    """The tasks on which the head was neither always right nor always wrong."""
    kept = []
    for task in sample:
        cell = selection.get(str(task))
        if cell is not None and 0 < cell.c < cell.n:
            kept.append(task)
    return kept


def task_weight(cell: Cell) -> float:
    """One over the variance of a sample, at the pass rate smoothed by Laplace's rule."""
    q = (cell.c + 1) / (cell.n + 2)
    return 1 / (q * (1 - q))


def merge(blocks: Sequence[Cells], tasks: Iterable[int]) -> Cells:
    """The baseline: each task's cells summed over the blocks. A task that any lacks is dropped."""
    baseline = {}
    for task in map(str, tasks):
        if blocks and all(task in block for block in blocks):
            baseline[task] = total([block[task] for block in blocks])
    return baseline


def run_sigma(selection: Cells, blocks: Sequence[Cells], kept: Iterable[int]) -> float:
    """How much the head's score varies between runs beyond what sampling explains, before any floor."""
    tasks = [task for task in map(str, kept) if all(task in block and block[task].n for block in blocks)]
    if len(blocks) < 2 or not tasks:
        return 0.0
    weights = [task_weight(selection[task]) for task in tasks]
    total_weight = plain_sum(weights)

    means = []
    sampling_variances = []
    for block in blocks:
        weighted = [(w, block[task]) for w, task in zip(weights, tasks, strict=True)]
        means.append(plain_sum(w * cell.rate for w, cell in weighted) / total_weight)
        terms = (w * w * cell.rate * (1 - cell.rate) / max(1, cell.n - 1) for w, cell in weighted)
        sampling_variances.append(plain_sum(terms) / total_weight**2)

    excess = statistics.variance(means) - statistics.fmean(sampling_variances)
    return math.sqrt(max(0.0, excess))


def run_variance(sigma: float, blocks: int) -> float:
    """The candidate's one run carries sigma^2, and the baseline the mean of `blocks` such runs."""
    return sigma**2 * (1 + 1 / max(1, blocks))


def decide(
    tasks: Sequence[int],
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
    """The weighted test.

    `tasks` are the kept ones outside the batch, and `blocks` counts those that make the baseline.
    """
    paired = pair_up(tasks, baseline, candidate)
    pairs = list(paired.values())
    weights = [task_weight(selection[task]) for task in paired]
    differences = [pair.difference for pair in pairs]

    gain, se_task = _weighted_mean_and_error(differences, weights)
    se = math.sqrt(se_task**2 + run_variance(sigma, blocks))
    z = gain / se if se else 0.0

    figures = {
        **pass_figures(pairs),
        "z": z,
        "gain": gain,
        "delta": gain,
        "se": se,
        "se_task": se_task,
        "kept": kept,
        **_cap_figures(selection, pairs, kept=kept, set_size=set_size),
    }
    reasons = thresholds.count_reason("insufficient_kept_tasks", len(pairs))
    if gain <= 0:
        reasons.append(f"gain {gain:.5f} <= 0")
    reasons += thresholds.z_reason("weighted_z", z)
    reasons += thresholds.cap_reason(figures["c_cap_rate"])
    unsure = ("c_cap_rate", "h_cap_rate_set") if len(selection) < set_size else ()
    return Decision(figures, reasons, differences, len(tasks) - len(pairs), unsure, figures["h_cap_rate_set"])


def _weighted_mean_and_error(differences: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    if not differences:
        return 0.0, 0.0
    terms = [w * d for w, d in zip(weights, differences, strict=True)]
    total_weight = plain_sum(weights)
    mean = plain_sum(terms) / total_weight
    error = math.sqrt(plain_sum(term * term for term in terms)) / total_weight
    return mean, error


def _cap_figures(selection: Cells, pairs: Sequence[Pair], *, kept: int, set_size: int) -> dict[str, float | None]:
    """A candidate runs only on kept tasks, so its rate on the set is the head's plus the change."""
    head_on_set = cap_rate(list(selection.values()))
    head_on_kept = cap_rate([pair.head for pair in pairs])
    candidate_on_kept = cap_rate([pair.candidate for pair in pairs])
    candidate_on_set = None
    if head_on_set is not None and head_on_kept is not None and candidate_on_kept is not None:
        candidate_on_set = head_on_set + (candidate_on_kept - head_on_kept) * kept / set_size
    return {
        "c_cap_rate": candidate_on_set,
        "c_cap_rate_kept": candidate_on_kept,
        "h_cap_rate_kept": head_on_kept,
        "h_cap_rate_set": head_on_set,
    }
