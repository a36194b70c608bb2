"""The heat map of a step's weights: how well each tensor that moved agrees with our replay."""

import re
from dataclasses import dataclass
from typing import Any

GREEN_HUE = 130
LAYERS_PER_TABLE = 16
"""As many as fit a wide page."""
NO_LAYER = "other"
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

Cell = dict[str, Any]
"""A tensor's figures, with its `name` and `hue`."""


@dataclass(frozen=True)
class LayerTable:
    heading: str
    layers: list[str]
    rows: dict[str, dict[str, Cell]]
    """By kind of tensor, then by layer."""


@dataclass(frozen=True)
class HeatMap:
    tables: list[LayerTable]
    outside_layers: dict[str, Cell]


def place(name: str) -> tuple[str, str, str]:
    """A tensor's stack of layers, its layer in that, and its kind."""
    name = name.removesuffix(".weight")
    match = _LAYER.search(name)
    return (name[: match.start()], match[1], name[match.end() :]) if match else ("", NO_LAYER, name)


def heat_map(tensors: dict[str, dict[str, Any]]) -> HeatMap | None:
    """None if no tensor moved."""
    stacks: dict[str, dict[str, dict[str, Cell]]] = {}
    outside_layers = {}
    for name, figures in sorted(tensors.items()):
        if not figures["moved"]:
            continue
        stack, layer, kind = place(name)
        cell = figures | {"name": name, "hue": _hue(figures["agreement"])}
        if layer == NO_LAYER:
            outside_layers[kind] = cell
        else:
            stacks.setdefault(stack, {}).setdefault(kind, {})[layer] = cell

    tables = []
    for stack, rows in stacks.items():
        heading = f"{stack} layer" if len(stacks) > 1 else "layer"
        layers = sorted({layer for row in rows.values() for layer in row}, key=lambda text: (len(text), text))
        for start in range(0, len(layers), LAYERS_PER_TABLE):
            tables.append(LayerTable(heading, layers[start : start + LAYERS_PER_TABLE], dict(sorted(rows.items()))))
    return HeatMap(tables, outside_layers) if tables or outside_layers else None


def _hue(agreement: float) -> int:
    """Red is half or more differing, which is chance."""
    return round(GREEN_HUE * (1 - min(1.0, 2 * (1 - agreement)) ** 0.5))
