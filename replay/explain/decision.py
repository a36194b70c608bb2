"""A decision in plain words: why, by what margin, and how often chance alone would pass.

`figures` holds a decision's numbers under the gate's names (`z`, `n`, `delta`, `c_cap_rate`,
`h_cap_rate`, `h_pass`, `c_pass`). Any of them may be absent or None.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from replay.paired import Thresholds, chance_above

_SMALLEST_CHANCE_SHOWN = 1e-4
"""The last digit of a percentage with two decimals."""
_WHOLE_PERCENT_FROM = 0.05
"""Below this, rounding to a whole percent would lose too much."""
_HISTOGRAM_DECIMALS = 4


def explain(
    colour: str,
    figures: Mapping[str, Any],
    thresholds: Thresholds,
    reasons: Sequence[str] = (),
) -> list[str]:
    """The lines of a report's summary. `reasons` are shown only when there is no figure to show."""
    grounds = "; ".join(_against_thresholds(figures, thresholds) or reasons)
    lines = [f"{colour.upper()}: {grounds or 'no figures were published'}."]

    head = figures.get("h_pass")
    candidate = figures.get("c_pass")
    if head is not None and candidate is not None:
        lines.append(f"The candidate passed {candidate:.1%} of its samples, and the head {head:.1%}.")

    lines.append(_by_chance(figures.get("z"), thresholds.z_min))
    return lines


def _against_thresholds(figures: Mapping[str, Any], thresholds: Thresholds) -> list[str]:
    clauses = []
    z = figures.get("z")
    if z is not None:
        side = "clears" if thresholds.clears(z) else "misses"
        margin = abs(z - thresholds.z_min)
        clauses.append(f"z = {z:.2f} {side} the bar of {thresholds.z_min:g} by {margin:.2f}")

    cap_rate = figures.get("c_cap_rate")
    if cap_rate is not None:
        side = "under" if cap_rate < thresholds.cap_max else "not under"
        limit = f"the limit of {thresholds.cap_max:.0%}"
        head_rate = figures.get("h_cap_rate")
        beside = "" if head_rate is None else f" ({head_rate:.1%} of the head's)"
        clauses.append(f"{cap_rate:.1%} of its answers hit the token cap{beside}, {side} {limit}")

    tasks = figures.get("n")
    if tasks is not None:
        side = "enough" if tasks >= thresholds.min_tasks else "too few"
        clauses.append(f"{tasks:,} tasks were scored, {side} ({thresholds.min_tasks:,} needed)")
    return clauses


def _by_chance(z: float | None, bar: float) -> str:
    sentence = f"A candidate no better than the head clears this bar {how_often(chance_above(bar))}"
    if z is not None and z > bar:
        sentence += f", and reaches z = {z:.2f} {how_often(chance_above(z))}"
    return sentence + "."


def how_often(chance: float) -> str:
    """A chance in words."""
    if chance < _SMALLEST_CHANCE_SHOWN:
        return f"less than {_SMALLEST_CHANCE_SHOWN:.2%} of the time"
    if chance >= _WHOLE_PERCENT_FROM:
        return f"about {chance:.0%} of the time"
    return f"about {chance:.2%} of the time"


def section(
    era: str | None,
    colour: str,
    figures: Mapping[str, Any],
    thresholds: Thresholds,
    differences: Sequence[float] = (),
) -> dict[str, Any]:
    """The same decision as data, for a report's JSON."""
    z = figures.get("z")
    return {
        "decision": colour,
        "z": z,
        "era": era,
        "z_min": thresholds.z_min,
        "margin": None if z is None else z - thresholds.z_min,
        "null_pass_rate": chance_above(thresholds.z_min),
        "tasks": figures.get("n"),
        "cap_rate": figures.get("c_cap_rate"),
        "head_cap_rate": figures.get("h_cap_rate"),
        "gain": figures.get("delta"),
        "differences": _histogram(differences),
    }


def _histogram(differences: Sequence[float]) -> list[list[float]]:
    """[difference, number of tasks], in ascending order."""
    # Adding 0.0 turns -0.0 into 0.0.
    tally = Counter(round(d, _HISTOGRAM_DECIMALS) + 0.0 for d in differences)
    return [[difference, tasks] for difference, tasks in sorted(tally.items())]
