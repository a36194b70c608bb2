"""The trials' results, summed up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

Trial = dict[str, Any]

VERDICTS = ("mismatch", "inconclusive", "consistent")
ROW_COUNTS = ("testable", "named", "doubted")
HEADINGS = ("Turn", "Trials", *VERDICTS, "Depth", "Row testable", "Row named", "Row doubted", "Others named")


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _row(kind: str, trials: list[Trial]) -> str:
    verdicts = [sum(trial["verdict"] == verdict for trial in trials) for verdict in VERDICTS]
    depths = sorted({trial["depth"] for trial in trials if trial["verdict"] != "consistent" and "honest" not in kind})
    of_row: list[object] = [""] * len(ROW_COUNTS)
    if trials[0]["row"] is not None:
        of_row = [sum(trial[key] for trial in trials) for key in ROW_COUNTS]
    others = sum(trial["wrongly_named"] for trial in trials)
    return _line([kind, len(trials), *verdicts, ", ".join(depths), *of_row, others])


def _largest(values: Iterable[float]) -> str:
    largest = max(values, default=None)
    return "there was none" if largest is None else f"{largest:.1f}"


def table(trials: list[Trial]) -> Iterator[str]:
    """Markdown: a row for each kind of turn, then the figures on single rollouts."""
    by_kind = defaultdict(list)
    for trial in trials:
        by_kind[trial["kind"]].append(trial)
    yield _line(HEADINGS)
    yield "|---" * len(HEADINGS) + "|"
    for kind, of_kind in by_kind.items():
        yield _row(kind, of_kind)
    yield ""

    honest = by_kind["honest"]
    reweighted = [trial for trial in trials if trial["row"] is not None]
    for layers in sorted({trial["layers"] for trial in honest + reweighted}):
        shares = [trial["testable_share"] for trial in honest + reweighted if trial["layers"] == layers]
        average = sum(shares) / len(shares)
        yield f"Rows testable with {layers} layers: {average:.0%} on average, {min(shares):.0%} at least."
    yield f"Largest z of an honest turn's row: {_largest(trial['largest_other_z'] for trial in honest)}."
    yield f"Largest z of another row beside a reweighted one: {_largest(t['largest_other_z'] for t in reweighted)}."
    passed = [trial["row_z"] for trial in reweighted if trial["verdict"] == "consistent"]
    yield f"Largest z of a reweighted row that stayed consistent: {_largest(passed)}."
    alone = sum(trial["by_sample_alone"] for trial in honest)
    yield f"Honest turns cleared by a sample of the noise alone: {alone} of {len(honest)}."
    unsampled = [verdict for trial in trials if (verdict := trial["verdict_without_sample"])]
    caught = sum(verdict != "consistent" for verdict in unsampled)
    yield f"Other turns that a sample cleared: {len(unsampled)}, of which the whole second replay stops {caught}."
    yield f"Processor time: {sum(trial['seconds'] for trial in trials) / 60:.1f} minutes."
