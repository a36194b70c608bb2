"""The charts of a ledger's `standing` section: the head's score, and who was paid, over the steps."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

HEIGHT = 150
MOST_DOTS = 40
"""With more scores than this, the line is their running mean, and the scores lie faintly behind it."""
MEANS_SHOWN = 20
"""How many windows of the running mean span the chart."""
NARROWEST_SPELL = 0.8
"""In percent, so that one step of thousands can still be seen."""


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


def _miners(standing: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those who were paid last come first."""
    steps = standing["steps"]
    bars: dict[int, list[dict[str, Any]]] = {}
    paid_for: Counter[int] = Counter()
    for spell in sorted(standing["pay_spells"], key=lambda spell: (-spell["last"], -spell["first"])):
        length = spell["last"] - spell["first"] + 1
        width = max(_x(length, len(steps)), NARROWEST_SPELL)
        x = min(_x(spell["first"], len(steps)), 100 - width)
        span = f"{steps[spell['first']]} to {steps[spell['last']]}"
        bars.setdefault(spell["uid"], []).append({"x": x, "width": width, "span": span})
        paid_for[spell["uid"]] += length
    return [{"uid": uid, "bars": of_miner, "steps": paid_for[uid]} for uid, of_miner in bars.items()]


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
        "miners": _miners(standing),
        "paid_now": [(each["uid"], _named(noun, each["step"])) for each in standing["paid_now"]],
    }
