"""The charts of a ledger's `standing` section: the head's score, and who was paid, over the steps."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

HEIGHT = 150
MOST_DOTS = 40
"""With more scores than this, the line is their running mean, and the scores lie faintly behind it."""
MEANS_SHOWN = 20
"""How many windows of the running mean span the chart."""
NARROWEST_SPELL = 0.8
"""In percent, so that one step of thousands can still be seen."""
MINERS_SHOWN = 12

Spell = Mapping[str, int]


def _x(place: float, steps: int) -> float:
    return round(100 * place / steps, 2)


def _score_chart(scores: Sequence[float | None]) -> dict[str, Any] | None:
    known = [(place, 100 * score) for place, score in enumerate(scores) if score is not None]
    if not known:
        return None
    values = [value for _, value in known]
    low = max(0, 2 * math.floor(min(values) / 2 - 0.25))
    high = min(100, 2 * math.ceil(max(values) / 2 + 0.25))

    def y(value: float) -> float:
        return round(HEIGHT * (high - value) / (high - low), 1)

    points = [(_x(place + 0.5, len(scores)), y(value)) for place, value in known]
    window = max(1, len(known) // MEANS_SHOWN) if len(known) > MOST_DOTS else 1
    means = [(x, y(fmean(values[max(0, end - window) : end]))) for end, (x, _) in enumerate(points, 1)]
    return {
        "points": points,
        "line": means[window - 1 :],
        "window": window,
        "ticks": [(f"{value}%", y(value)) for value in (high, (low + high) // 2, low)],
        "first": f"{values[0]:.1f}%",
        "last": f"{values[-1]:.1f}%",
    }


def _pay_chart(standing: Mapping[str, Any], spells: Mapping[int, Sequence[Spell]], start: int) -> dict[str, Any]:
    """A row for each miner, on an axis from the step at `start` to the last."""
    steps = standing["steps"]
    shown = len(steps) - start

    def bar(spell: Spell) -> dict[str, Any]:
        first = max(spell["first"], start)
        width = max(_x(spell["last"] - first + 1, shown), NARROWEST_SPELL)
        span = f"{steps[spell['first']]} to {steps[spell['last']]}"
        return {"x": min(_x(first - start, shown), 100 - width), "width": width, "span": span}

    miners = [
        {
            "uid": uid,
            "bars": [bar(spell) for spell in of_miner if spell["last"] >= start],
            "steps": sum(spell["last"] - spell["first"] + 1 for spell in of_miner),
        }
        for uid, of_miner in spells.items()
    ]
    return {
        "miners": miners,
        "first": _named(standing["noun"], steps[start]),
        "last": _named(standing["noun"], steps[-1]),
        "label_width": max(len(f"UID {uid}") for uid in spells),
    }


def _pay_charts(standing: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those who were paid last come first. If there are many, the newest also get a chart of their own time."""
    spells: dict[int, list[Spell]] = {}
    for spell in sorted(standing["pay_spells"], key=lambda spell: (-spell["last"], -spell["first"])):
        spells.setdefault(spell["uid"], []).append(spell)
    if len(spells) <= MINERS_SHOWN:
        return [_pay_chart(standing, spells, 0)] if spells else []
    newest = dict(islice(spells.items(), MINERS_SHOWN))
    start = min(of_miner[0]["first"] for of_miner in newest.values())
    return [_pay_chart(standing, newest, start), _pay_chart(standing, spells, 0)]


def _named(noun: str, label: str) -> str:
    """A bare number would not say what it counts."""
    return f"{noun} {label}" if label.isdigit() else label


def standing_view(standing: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if not standing or not standing["steps"]:
        return None
    noun = standing["noun"]
    return {
        "noun": noun,
        "first": _named(noun, standing["steps"][0]),
        "last": _named(noun, standing["steps"][-1]),
        "height": HEIGHT,
        "scores": _score_chart(standing["head_scores"]),
        "pay": _pay_charts(standing),
        "paid_now": [(each["uid"], _named(noun, each["step"])) for each in standing["paid_now"]],
    }
