"""How far a RED was from each of the gate's thresholds."""

from dataclasses import dataclass
from typing import Any

from replay.explain.figures import number, rate, whole
from replay.explain.shortfalls import Shortfall, of_the_bar
from replay.publishers.affine.defeat.answers import stated_gain
from replay.publishers.affine.gate import rounds
from replay.publishers.affine.gate.era_d import MIN_COVER
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.gate.scoring import Decision


@dataclass(frozen=True)
class Margin:
    shortfalls: list[Shortfall]
    bar: float | None
    se: float | None
    """The gate's own, for the gain."""


def margin_of(records: Records, ours: Decision | None) -> Margin:
    """By our figures if we have them, or else by the publisher's. A threshold that is not stated is not missed."""

    def figure(name: str) -> Any:
        return ours.figures.get(name) if ours else records.first(name)

    z, bar = number(figure("z")), number(_threshold(records, "z_min"))
    gain, se = _our_gain(ours) if ours else stated_gain(records)
    shortfalls = []
    if z is not None and bar is not None and (z < bar or (z == bar and not _threshold(records, "z_inclusive"))):
        shortfalls.append(of_the_bar(z, bar, gain, se))

    cap_rate, cap_max = rate(figure("c_cap_rate")), rate(_threshold(records, "cap_max"))
    if cap_rate is not None and cap_max is not None and cap_rate >= cap_max:
        shortfalls.append(Shortfall("cap_rate", cap_rate, cap_max))

    tasks, min_tasks = whole(figure("n")), whole(_threshold(records, "min_tasks"))
    if tasks is not None and min_tasks is not None and tasks < min_tasks:
        shortfalls.append(Shortfall("tasks", tasks, min_tasks))

    cover = rate(figure("cover"))
    min_cover = rate(records.round.hint("settings.min_cover", MIN_COVER)) if records.round else MIN_COVER
    if cover is not None and min_cover is not None and cover < min_cover:
        shortfalls.append(Shortfall("cover", cover, min_cover))
    return Margin(shortfalls, bar, se)


def _our_gain(ours: Decision) -> tuple[float | None, float | None]:
    if "se" in ours.figures:
        return ours.figures["delta"], ours.figures["se"]
    squares = sum(difference**2 for difference in ours.differences)
    return ours.figures["delta"], squares**0.5 / len(ours.differences) if squares else None


def _threshold(records: Records, name: str) -> Any:
    """One of `Records.thresholds`, whether or not the others are known."""
    stated = records.first(name)
    if stated is None and records.round:
        return rounds.fallback_thresholds(records.round).get(name)
    return stated
