"""The geometry of the charts of rollout weights and of the gate.

An x is in percent of the width and a y is in pixels, so a chart stretches to its page while its text keeps its size.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from replay.explain.figures import points
from replay.wording import brief

HEIGHT = 150
LOWEST_WEIGHT, HIGHEST_WEIGHT = -1.5, 2.5
ROW_LABEL_WIDTH = 20
"""What "row 123" takes of a phone's width, in percent."""
SIDE_BARS = 4
"""On each side of the histogram's zero. With more, their counts would touch on a phone."""
ENTRY_HEIGHT = 24
LONGEST_STATUS = 12

Chart = dict[str, Any]


def _across(share: float) -> float:
    """From -1 at the left to 1 at the right, with a margin for the label of a tick."""
    return round(50 + 44 * share, 2)


def weights_chart(units: Sequence[dict[str, Any]]) -> Chart | None:
    """Each rollout's fitted weight and its interval. A suspect is labelled if there is room."""
    if not units:
        return None

    def y(weight: float) -> float:
        shown = min(max(weight, LOWEST_WEIGHT), HIGHEST_WEIGHT)
        return round(HEIGHT * (HIGHEST_WEIGHT - shown) / (HIGHEST_WEIGHT - LOWEST_WEIGHT), 1)

    marks = []
    last_labelled = -math.inf
    for index, unit in enumerate(units):
        x = round(2 + 94 * (index + 0.5) / len(units), 2)
        is_labelled = "kind" in unit and x - last_labelled >= ROW_LABEL_WIDTH
        if is_labelled:
            last_labelled = x
        marks.append(
            unit
            | {"x": x, "y": y(unit["weight"]), "low": y(unit["interval"][0]), "high": y(unit["interval"][1])}
            | {"style": "suspect" if "kind" in unit else "tested" if unit["testable"] else "faint"}
            | {"is_labelled": is_labelled}
        )
    return {"marks": marks, "ticks": [(weight, y(weight)) for weight in (2, 1, 0, -1)], "height": HEIGHT}


def gauge(gate: dict[str, Any]) -> Chart | None:
    """A turn's z against its bar. The gain is z times its standard error, so one scale shows both."""
    z, bar, gain = gate.get("z"), gate.get("z_min"), gate.get("gain")
    if z is None or bar is None:
        return None
    reach = max(3.0, 1.2 * abs(z), 1.2 * abs(bar))

    def mark(value: float, label: str) -> dict[str, Any]:
        x = _across(value / reach)
        return {"x": x, "label": label, "anchor": "start" if x < 35 else "end" if x > 65 else "middle"}

    found, needed = f"z = {z:.2f}", f"z = {bar:g}"
    if gain is not None and z:
        found = f"gain {points(gain)} points, {found}"
        needed = f"{points(gain * bar / z)} points, {needed}"
    style = "loss" if min(z, gain or 0) < 0 else "gain" if z > bar else "neutral"
    return {"found": mark(z, found) | {"style": style}, "needed": mark(bar, f"needed {needed}")}


def histogram(differences: Sequence[Sequence[float]]) -> Chart | None:
    """Tasks by the difference of their two pass rates, from pairs of a difference and its number of tasks."""
    if not differences:
        return None
    largest = max(abs(difference) for difference, _ in differences)
    reach = 0.5 if largest < 0.5 + 0.25 / SIDE_BARS else 1.0  # The last bar also takes half a step beyond it.
    step = reach / SIDE_BARS
    tasks: Counter[int] = Counter()
    for difference, number in differences:
        distance = math.floor(min(abs(difference), reach) / step + 0.5)
        tasks[distance if difference > 0 else -distance] += int(number)
    tallest = max(1, *tasks.values())
    bars = [
        {
            "x": _across(place / SIDE_BARS),
            "top": round((HEIGHT - 19) * (1 - number / tallest) + 18, 1),
            "tasks": number,
            "style": "gain" if place > 0 else "loss" if place < 0 else "faint",
        }
        for place, number in sorted(tasks.items())
    ]
    return {"bars": bars, "ticks": _point_ticks(reach, decimals=0), "step": 100 * step, "height": HEIGHT}


def entries_chart(gate: dict[str, Any]) -> Chart | None:
    """A round's scored entries, each with its gain on the head and the 95% interval of that."""
    entries = [entry for entry in gate.get("entries", ()) if entry["delta"] is not None]
    if not entries:
        return None
    reach = max(max(abs(entry["delta"]) + 2 * abs(entry["se"]) for entry in entries), 1e-3)
    marks = []
    for place, entry in enumerate(entries):
        delta, margin = entry["delta"], 1.96 * entry["se"]
        status = brief(entry["status"] or entry["published_status"], LONGEST_STATUS)
        marks.append(
            {"label": f"UID {entry['uid']}, {status}", "why": entry["why"], "style": _entry_style(entry)}
            | {"x": _across(delta / reach), "y": ENTRY_HEIGHT * (place + 0.5)}
            | {"low": _across((delta - margin) / reach), "high": _across((delta + margin) / reach)}
        )
    return {"marks": marks, "ticks": _point_ticks(reach, decimals=1), "height": ENTRY_HEIGHT * len(entries)}


def _entry_style(entry: dict[str, Any]) -> str:
    status = entry["status"] or entry["published_status"]
    if status == "winner":
        return "gain" if entry["delta"] >= 0 else "loss"
    return "tested" if status == "lost" else "faint"


def _point_ticks(reach: float, decimals: int) -> list[tuple[str, float]]:
    shares = (-1, -0.5, 0, 0.5, 1)
    return [(f"{100 * share * reach:+.{decimals}f}" if share else "0", _across(share)) for share in shares]
