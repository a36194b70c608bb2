"""Systems against each other, on the questions that they all answer.

Two systems answer the same questions, so only those that exactly one gets right say which is
better. The exact sign test on them is McNemar's. Two intervals can overlap where it is significant.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from replay import explain
from replay.paired import Thresholds, holm_adjusted, paired_z, sign_test
from replay.sql import scoring
from replay.sql.scoring import GradedQuestion

SIGNIFICANCE = 0.05

Graded = Sequence[GradedQuestion]


def on_shared_questions(systems: Mapping[str, Graded]) -> dict[str, Graded]:
    """Each system, less the questions that another does not answer."""
    shared = set.intersection(*({each.position for each in graded} for graded in systems.values()))
    return {label: [each for each in graded if each.position in shared] for label, graded in systems.items()}


def ranking_section(systems: Mapping[str, Graded], files: Mapping[str, str]) -> dict[str, Any]:
    """`systems` in the order given, each with its rank, and `pairs`, each with the higher system first."""
    shared = on_shared_questions(systems)
    totals = {label: scoring.totals(graded) for label, graded in shared.items()}
    best_first = sorted(totals, key=lambda label: -totals[label]["correct"])
    pairs = [_pair(higher, lower, shared) for higher, lower in combinations(best_first, 2)]
    for pair, adjusted in zip(pairs, holm_adjusted([pair["p"] for pair in pairs]), strict=True):
        pair |= {"adjusted_p": adjusted, "significant": adjusted < SIGNIFICANCE}

    entries = []
    for label, own in totals.items():
        entry = {
            "file": files[label],
            "label": label,
            "rank": 1 + sum(other["correct"] > own["correct"] for other in totals.values()),
            "answered": len(systems[label]),
            "better_than": [pair["lower"] for pair in pairs if pair["higher"] == label and pair["significant"]],
        }
        entries.append(entry | own)
    return {"systems": entries, "pairs": pairs, "significance": SIGNIFICANCE}


def _pair(higher: str, lower: str, shared: Mapping[str, Graded]) -> dict[str, Any]:
    gained, lost = _changes(shared[higher], shared[lower])
    return {
        "higher": higher,
        "lower": lower,
        "only_higher": len(gained),
        "only_lower": len(lost),
        "p": sign_test(len(gained), len(lost)),
    }


def _changes(graded: Graded, baseline: Graded) -> tuple[list[int | str], list[int | str]]:
    """The questions that only the first gets right, and those that only the second does."""
    pairs = list(zip(graded, baseline, strict=True))
    gained = [new.label for new, old in pairs if new.grade.matches and not old.grade.matches]
    lost = [new.label for new, old in pairs if old.grade.matches and not new.grade.matches]
    return gained, lost


def gate_section(systems: Mapping[str, Graded], z_min: float) -> dict[str, Any]:
    """Affine's paired gate, and the sign test, for the first system against the last."""
    label, *_, other = systems
    graded, baseline = on_shared_questions({label: systems[label], other: systems[other]}).values()
    pairs = [(new, old) for new, old in zip(graded, baseline, strict=True) if not new.has_broken_gold]
    differences = [float(new.grade.matches - old.grade.matches) for new, old in pairs]
    gained, lost = _changes(graded, baseline)
    p_value = sign_test(len(gained), len(lost))

    # z alone decides: SQL has no token cap, and any number of questions will do.
    thresholds = Thresholds(z_min=z_min, z_inclusive=False, cap_max=1.0, min_tasks=0)
    z = paired_z(differences)
    figures = {"z": z, "delta": fmean(differences) if differences else 0.0, "n": len(differences)}
    return explain.section(None, "green" if thresholds.clears(z) else "red", figures, thresholds, differences) | {
        "systems": [label, other],
        "questions": len(graded),
        "correct": [sum(each.grade.matches for each in side) for side in (graded, baseline)],
        "gained": gained,
        "lost": lost,
        "sign_test_p": p_value,
        "significant": p_value < SIGNIFICANCE,
    }
