"""The trials' results, summed up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from benchmarks.adapters.publishing import KINDS
from simulator.wire import Json

OUTCOMES = ("consistent", "inconclusive", "mismatch")
HEADINGS = (
    "Trainer",
    "Updates",
    "Trials",
    *OUTCOMES,
    "A proof failed",
    "Cosine",
    "Distance / noise",
    "Worst output / noise",
    "Rightly named",
    "Wrongly named",
)


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _span(values: list[float], digits: int) -> str:
    if not values:
        return ""
    low, high = f"{min(values):.{digits}f}", f"{max(values):.{digits}f}"
    return low if low == high else f"{low} to {high}"


def _names_the_right_one(trial: Json) -> bool:
    return trial.get("row") in trial["suspects"] or trial.get("tensor") in trial["edited"]


def _names_a_wrong_one(trial: Json) -> bool:
    """A flipped reward changes every row of its group, so none of those is wrong."""
    rows = set(trial["suspects"]) - set(trial.get("changed_rows", []))
    return bool(rows or set(trial["edited"]) - {trial.get("tensor")})


def _row(kind: str, updates: int, trials: list[Json]) -> str:
    outcomes = Counter(trial["outcome"] for trial in trials)
    has_culprit = "row" in trials[0] or "tensor" in trials[0]
    return _line(
        [
            kind,
            updates,
            len(trials),
            *(outcomes[outcome] for outcome in OUTCOMES),
            sum(bool(trial["failed_proofs"]) for trial in trials),
            _span([trial["cosine"] for trial in trials if trial["cosine"] is not None], 3),
            _span([trial["distance"] / trial["noise"] for trial in trials if trial["noise"]], 1),
            _span([trial["worst_row"] for trial in trials if trial["worst_row"] is not None], 1),
            sum(map(_names_the_right_one, trials)) if has_culprit else "",
            sum(map(_names_a_wrong_one, trials)),
        ]
    )


def calibrations(trials: list[Json]) -> Iterator[str]:
    """The cosines that the noisy trainers really have."""
    for kind in KINDS:
        cosines = [trial["gradient_cosine"] for trial in trials if trial["kind"] == kind and "gradient_cosine" in trial]
        if cosines:
            yield f"The first gradient's cosine with fp32's was {_span(cosines, 2)} for: {kind}."


def table(trials: list[Json]) -> Iterator[str]:
    """Markdown: a row for each kind of trainer and length. The three counts are of the check `replay.training`."""
    grouped = defaultdict(list)
    for trial in trials:
        grouped[trial["kind"], trial["updates"]].append(trial)
    yield _line(HEADINGS)
    yield "|---" * len(HEADINGS) + "|"
    for kind, updates in sorted(grouped, key=lambda key: (list(KINDS).index(key[0]), key[1])):
        yield _row(kind, updates, grouped[kind, updates])
    yield ""
    yield from calibrations(trials)
    if skipped := sum(trial["outcome"] == "skipped" for trial in trials):
        yield f"The training was not replayed in {skipped} of {len(trials)} trials."
    honest = Counter(trial["verdict"] for trial in trials if trial["kind"].startswith("honest"))
    yield f"Whole verdicts on honest trainers: {', '.join(f'{count} {name}' for name, count in honest.items())}."
    yield f"Processor time of the audits: {sum(trial['seconds'] for trial in trials) / 60:.1f} minutes."
