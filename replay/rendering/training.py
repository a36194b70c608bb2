"""What the HTML page shows of a round's replayed training: its curves, and how each module's update agrees."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from replay.rendering import curves
from replay.rendering.heat import GREEN_HUE, NO_LAYER, place
from replay.wording import count, join_truncated

FIGURES = {"losses": "Loss", "gradient_norms": "Gradient norm"}
REPLAY_STYLES = ("ours", "again")
RED_RATIO = 4
"""A cell is green up to our own noise, and red from this many times it. The colours judge nothing."""
LEAST_NOISE = 0.001
"""Less noise is taken as this much, or two replays that happen to agree would turn every cell red."""


@dataclass(frozen=True)
class Cell:
    text: str
    title: str
    hue: int | None
    is_edited: bool


@dataclass(frozen=True)
class ModuleTable:
    """Layers are rows, since a model has more of them than kinds of module."""

    kinds: list[str]
    rows: dict[str, dict[str, Cell]]
    note: str


@dataclass(frozen=True)
class TrainingView:
    charts: dict[str, curves.Chart]
    legend: dict[str, str]
    """The name of each style of line."""
    notes: list[str]
    overall: str
    modules: ModuleTable | None


def training_view(section: dict[str, Any] | None) -> TrainingView | None:
    """The view of a report's `training` section, if it has one."""
    if not section:
        return None
    replays = dict(zip(REPLAY_STYLES, section["replays"], strict=False))
    charts = {}
    if section["replayed"]:
        for key, name in FIGURES.items():
            ours = {style: replay[key] for style, replay in replays.items()}
            published, starts = section["published"][key], section["stage_starts"]
            charts[name] = curves.chart(ours, published, section["replayed"], starts, from_zero=key == "gradient_norms")
    legend = {style: f"our replay in {replay['precision']}" for style, replay in replays.items()}
    return TrainingView(
        charts,
        legend | {"published": "published"},
        _notes(section, charts),
        _agreement(section),
        _module_table(section["modules"], set(section["edited"])),
    )


def _notes(section: dict[str, Any], charts: dict[str, curves.Chart]) -> list[str]:
    """What the charts leave out or merge."""
    updates, replayed = section["updates"], section["replayed"]
    notes = []
    if replayed < updates:
        notes.append(f"Only what we replayed is drawn: {replayed:,} of {count(updates, 'update')}.")
    if (stride := curves.updates_per_point(replayed)) > 1:
        notes.append(f"Each point is the mean of up to {stride:,} updates.")
    for key, name in FIGURES.items():
        if (length := len(section["published"][key])) != updates:
            notes.append(f"{name}: {count(length, 'value')} published for {count(updates, 'update')}.")
        if name in charts and (off_scale := charts[name].off_scale):
            notes.append(f"{name}: {count(off_scale, 'published value')} off the scale, marked by a triangle.")
    return notes


def _agreement(figures: dict[str, Any]) -> str:
    formats = {"cosine": "cosine {:.4f}", "distance": "distance {:.3g}", "noise": "our own noise {:.3g}"}
    return ", ".join(text.format(figures[key]) for key, text in formats.items() if figures[key] is not None)


def _hue(distance: float | None, noise: float | None) -> int | None:
    if distance is None:
        return None
    if noise is None:
        redness = math.sqrt(distance)
    else:
        redness = math.log(max(1.0, distance / max(noise, LEAST_NOISE)), RED_RATIO)
    return round(GREEN_HUE * (1 - min(1.0, redness)))


def _module_table(modules: dict[str, dict[str, Any]], edited: Collection[str]) -> ModuleTable | None:
    if not modules:
        return None
    places = {name: place(name) for name in modules}
    has_several_stacks = len({stack for stack, layer, _ in places.values() if layer != NO_LAYER}) > 1

    def order(name: str) -> tuple[bool, str, int, str]:
        stack, layer, _ = places[name]
        return layer == NO_LAYER, stack, len(layer), layer

    rows: dict[str, dict[str, Cell]] = {}
    for name in sorted(modules, key=order):
        stack, layer, kind = places[name]
        figures = modules[name]
        rows.setdefault(f"{stack} {layer}".strip() if has_several_stacks else layer, {})[kind] = Cell(
            text="-" if figures["cosine"] is None else f"{figures['cosine']:.3f}",
            title=f"{name}: {_agreement(figures)}",
            hue=_hue(figures["distance"], figures["noise"]),
            is_edited=name in edited,
        )
    return ModuleTable(sorted({kind for _, _, kind in places.values()}), rows, _table_note(modules, edited))


def _table_note(modules: dict[str, dict[str, Any]], edited: Collection[str]) -> str:
    has_noise = {figures["noise"] is not None for figures in modules.values()}
    sentences = ["Each cell is the cosine between our B·A and the published adapter's."]
    if True in has_noise:
        sentences.append(f"Green is a distance within our own noise, and red is {RED_RATIO} times that or more.")
    if False in has_noise:
        sentences.append("With no measure of our noise, green is a distance of 0, and red is 1 or more.")
    if edited:
        sentences.append(f"A box and a star mark {count(len(edited), 'edited tensor')}:")
        sentences.append(f"{join_truncated(sorted(edited), 3)}.")
    return " ".join(sentences)
