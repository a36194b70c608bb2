"""A decision in plain words: why, by what margin, and how often chance alone would pass."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from replay.paired import Thresholds, chance_above


def explain(colour: str, figures: Mapping[str, Any], thresholds: Thresholds, reasons: Sequence[str] = ()) -> list[str]:
    z, capped, tasks = figures.get("z"), figures.get("c_cap_rate"), figures.get("n")
    tests = []
    if z is not None:
        side = "clears" if thresholds.clears(z) else "misses"
        tests.append(f"z = {z:.2f} {side} the bar of {thresholds.z_min:g} by {abs(z - thresholds.z_min):.2f}")
    if capped is not None:
        side = "under" if capped < thresholds.cap_max else "not under"
        tests.append(f"{capped:.1%} of its answers hit the token cap, {side} the limit of {thresholds.cap_max:.0%}")
    if tasks is not None:
        side = "enough" if tasks >= thresholds.min_tasks else "too few"
        tests.append(f"{tasks:,} tasks were scored, {side} ({thresholds.min_tasks:,} needed)")
    lines = [f"{colour.upper()}: {'; '.join(tests or reasons) or 'no figures were published'}."]
    if figures.get("h_pass") is not None and figures.get("c_pass") is not None:
        lines.append(
            f"The candidate passed {figures['c_pass']:.1%} of its samples, and the head {figures['h_pass']:.1%}."
        )
    luck = f"A candidate no better than the head clears this bar {_often(chance_above(thresholds.z_min))}"
    lucky = f", and reaches z = {z:.2f} {_often(chance_above(z))}" if z is not None and z > thresholds.z_min else ""
    return [*lines, f"{luck}{lucky}."]


def _often(chance: float) -> str:
    if chance < 1e-4:
        return "less than 0.01% of the time"
    return f"about {chance:.0%} of the time" if chance >= 0.05 else f"about {chance:.2%} of the time"


def section(
    era: str | None, colour: str, figures: Mapping[str, Any], thresholds: Thresholds, differences: Sequence[float] = ()
) -> dict[str, Any]:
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
        "gain": figures.get("delta"),
        "differences": sorted(map(list, Counter(round(d, 4) + 0.0 for d in differences).items())),
    }
