"""A report as one self-contained HTML page. It has no scripts, and Jinja escapes all published text."""

import re
from collections.abc import Sequence
from typing import Any

from replay.rendering import curves
from replay.rendering.defeats import defeats_view
from replay.rendering.sampling import passages_view
from replay.rendering.sql import sql_view
from replay.rendering.templates import template
from replay.rendering.training import training_view
from replay.rendering.views import badge, grids, headline, label, ranked, tone
from replay.report import Report

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(.*)")
WIDTH, HEIGHT = 860, 170
LABEL_WIDTH, ROW_HEIGHT = 150, 24


def _heat_map(tensors: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    """Rows are kinds of tensor and columns are layers. Red is half or more differing, which is chance."""
    rows: dict[str, dict[str, Any]] = {}
    for name, figures in tensors.items():
        if figures["moved"]:
            match = _LAYER.search(name)
            layer, kind = (match[1], match[2]) if match else ("other", ".".join(name.split(".")[-2:]))
            hue = round(130 * (1 - min(1.0, 2 * (1 - figures["agreement"])) ** 0.5))
            rows.setdefault(kind.removesuffix(".weight"), {})[layer] = figures | {"name": name, "hue": hue}
    layers = sorted({layer for row in rows.values() for layer in row}, key=lambda text: (len(text), text))
    return {"layers": layers, "rows": dict(sorted(rows.items()))} if rows else None


def _weights_chart(units: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    def y(weight: float) -> float:
        return round(HEIGHT * (2.5 - min(max(weight, -1.5), 2.5)) / 4, 1)

    marks = [
        unit
        | {"x": round(WIDTH * (index + 0.5) / len(units), 1), "y": y(unit["weight"])}
        | {"low": y(unit["interval"][0]), "high": y(unit["interval"][1])}
        | {"style": "suspect" if "kind" in unit else "tested" if unit["testable"] else "faint"}
        for index, unit in enumerate(units)
    ]
    return {"marks": marks, "ticks": [(weight, y(weight)) for weight in (2, 1, 0, -1)]} if marks else None


def _gate_chart(gate: dict[str, Any]) -> dict[str, Any] | None:
    if gate.get("z") is None or gate.get("z_min") is None:
        return None
    differences = gate.get("differences") or []
    reach, tallest = (
        max(3.0, 1.2 * abs(gate["z"]), 1.2 * abs(gate["z_min"])),
        max((n for _, n in differences), default=1),
    )

    def x(share: float) -> float:
        return round(WIDTH * (0.5 + 0.47 * min(max(share, -1), 1)), 1)

    bars = [
        {"x": x(d), "height": round((HEIGHT - 18) * n / tallest + 1, 1), "value": d, "tasks": n} for d, n in differences
    ]
    gain = gate.get("gain")
    needed = gain * gate["z_min"] / gate["z"] if gain is not None and gate["z"] else None
    return {
        "bars": bars,
        "bar_width": max(3, min(36, WIDTH // (3 * len(bars) or 1))),
        "ticks": [(tick, x(tick)) for tick in (-1, -0.5, 0, 0.5, 1)],
        "means": [(name, value, x(value)) for name, value in (("needed", needed), ("gain", gain)) if value is not None],
        "z": x(gate["z"] / reach),
        "z_min": x(gate["z_min"] / reach),
    }


def _entries_chart(gate: dict[str, Any]) -> dict[str, Any] | None:
    """A round's scored entries, each with its gain on the head and the 95% interval of that."""
    entries = [entry for entry in gate.get("entries", ()) if entry["delta"] is not None]
    if not entries:
        return None
    reach = max(max(abs(entry["delta"]) + 2 * abs(entry["se"]) for entry in entries), 1e-3)

    def x(delta: float) -> float:
        return round(LABEL_WIDTH + (WIDTH - LABEL_WIDTH) * (0.5 + 0.46 * delta / reach), 1)

    marks = [
        entry
        | {"x": x(entry["delta"]), "y": ROW_HEIGHT * (place + 0.5)}
        | {"low": x(entry["delta"] - 1.96 * entry["se"]), "high": x(entry["delta"] + 1.96 * entry["se"])}
        | {"style": {"winner": "gain", "lost": "tested"}.get(entry["status"], "faint")}
        for place, entry in enumerate(entries)
    ]
    ticks = [(f"{100 * share * reach:+.1f}" if share else "0", x(share * reach)) for share in (-1, -0.5, 0, 0.5, 1)]
    return {"marks": marks, "ticks": ticks, "zero": x(0), "height": ROW_HEIGHT * len(entries)}


def render_page(report: Report, name: str = "page.html", **extra: Any) -> str:
    """The report's page. `name` may be a template that extends page.html, and `extra` its own variables."""
    sections, gate = report.sections, report.sections.get("gate") or {}
    return template(name).render(
        report=report,
        headline=headline(report),
        badge=badge(report),
        tone=tone(report),
        checks=[(label(check), check) for check in ranked(report.checks)],
        grids=list(grids(report)),
        heat=_heat_map((sections.get("weights") or {}).get("tensors", {})),
        weights=_weights_chart(sections.get("attribution", {}).get("rows", ())),
        gate=gate,
        gate_chart=None if sections.get("sql") else _gate_chart(gate),
        sql=sql_view(sections.get("sql")),
        entries=_entries_chart(gate),
        training=training_view(sections.get("training")),
        passages=passages_view(sections.get("sampling")),
        defeats=defeats_view(report),
        frame=curves,
        width=WIDTH,
        height=HEIGHT,
        **extra,
    )
