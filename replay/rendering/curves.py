"""The geometry of a chart of one figure by update: our replays beside what was published.

Published values may be anything, so ours set the scale, and a value far from them is only marked at the edge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

WIDTH, HEIGHT = 420, 250
"""Narrow enough for its text to be read on a phone. A wide page shows two charts side by side."""
LEFT, RIGHT, TOP, BOTTOM = 72, 390, 22, 206
MAX_POINTS = 100
"""About three pixels to a point. Beyond this, a point is the mean of several updates."""
MAX_MARKERS = 25
"""More than this would touch each other."""
STAGE_LABEL_WIDTH = 60
REACH = 3
"""A published value is off the scale beyond this many times the size of our largest."""
LEAST_SHARE = 0.1
"""The axis spans at least this share of its largest value, so that rounding does not look like disagreement."""
SMALLEST, LARGEST = 1e-6, 1e100
"""The least span of an axis, and the size to which values are cut, so that no sum of them overflows."""

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    style: str
    runs: list[list[Point]]
    """The stretches between missing values."""
    markers: list[Point]


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[str, float]]
    stages: list[tuple[str, float]]
    """Each stage's label, which is empty if there is no room for it, and where it starts."""
    above: list[float]
    below: list[float]
    off_scale: int
    """How many published values the marks at `above` and `below` stand for."""


def updates_per_point(updates: int) -> int:
    """How many updates are averaged into each point of a line."""
    return math.ceil(updates / MAX_POINTS)


def chart(
    ours: dict[str, Sequence[Any]], published: Sequence[Any], updates: int, stage_starts: Sequence[int], from_zero: bool
) -> Chart:
    """The first `updates` values of each series. `ours` is keyed by the style of its line."""
    series = {style: [_number(value) for value in values[:updates]] for style, values in ours.items()}
    largest = max((abs(value) for values in series.values() for value in values if value is not None), default=0.0)
    reach = REACH * largest if largest > SMALLEST else 1.0
    claimed = [_number(value) for value in published[:updates]]
    outliers = {index: value for index, value in enumerate(claimed) if value is not None and abs(value) > reach}
    series = {"published": [None if index in outliers else value for index, value in enumerate(claimed)]} | series

    stride = updates_per_point(updates)
    runs = {style: _runs(values, stride) for style, values in series.items()}
    drawn = [value for line in runs.values() for run in line for _, value in run]
    levels = _levels([*drawn, 0.0] if from_zero or not drawn else drawn)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def edge_marks(is_above: bool) -> list[float]:
        places = {index // stride: index for index, value in outliers.items() if (value > 0) == is_above}
        return [_x(index, updates) for index in places.values()]

    lines = []
    for style, line in runs.items():
        placed = [[(_x(index, updates), y(value)) for index, value in run] for run in line]
        markers = [point for run in placed if updates <= MAX_MARKERS or len(run) == 1 for point in run]
        lines.append(Line(style, [run for run in placed if len(run) > 1], markers))
    return Chart(
        lines,
        x_ticks=_update_ticks(updates),
        y_ticks=[(f"{level:.4g}", y(level)) for level in levels],
        stages=_stages(stage_starts, updates),
        above=edge_marks(is_above=True),
        below=edge_marks(is_above=False),
        off_scale=len(outliers),
    )


def _number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if isinstance(value, float) and math.isnan(value):
        return None
    return float(max(-LARGEST, min(value, LARGEST)))


def _runs(values: Sequence[float | None], stride: int) -> list[list[Point]]:
    """The mean index and value of every `stride` values, in stretches that end where all of those are missing."""
    points: list[Point | None] = []
    for start in range(0, len(values), stride):
        known = {index: value for index, value in enumerate(values[start : start + stride], start) if value is not None}
        points.append((fmean(known.keys()), fmean(known.values())) if known else None)
    return [list(filter(None, run)) for is_known, run in groupby(points, key=bool) if is_known]


def _x(index: float, updates: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * (index + 0.5) / updates, 1)


def _round_step(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _levels(values: Sequence[float]) -> list[float]:
    """Evenly spaced round numbers that enclose the values."""
    low, high = min(values), max(values)
    span = max(high - low, LEAST_SHARE * max(abs(low), abs(high)), SMALLEST)
    high = max(high, low + span)
    step = _round_step(span / 5)
    return [multiple * step for multiple in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _update_ticks(updates: int) -> list[tuple[str, float]]:
    """Updates are numbered from 1."""
    step = round(_round_step(max(1, updates / 6)))
    return [(f"{number:,}", _x(number - 1, updates)) for number in sorted({1, *range(step, updates + 1, step)})]


def _stages(starts: Sequence[int], updates: int) -> list[tuple[str, float]]:
    if len(starts) < 2:
        return []
    numbers = {round(_x(start - 0.5, updates)): number for number, start in enumerate(starts, 1) if start < updates}
    ends = [*list(numbers)[1:], WIDTH]
    return [
        (f"stage {number}" if end - x >= STAGE_LABEL_WIDTH else "", x)
        for (x, number), end in zip(numbers.items(), ends, strict=False)
    ]
