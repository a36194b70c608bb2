"""A report as one self-contained HTML page. It has no scripts, and Jinja escapes all published text."""

from collections.abc import Iterable
from typing import Any

from replay.rendering import charts, curves
from replay.rendering.defeats import defeats_view
from replay.rendering.heat import heat_map
from replay.rendering.sampling import passages_view
from replay.rendering.sql import sql_view
from replay.rendering.templates import template
from replay.rendering.training import training_view
from replay.rendering.views import badge, grids, headline, label, ranked, tone
from replay.report import Report
from replay.trust import Check


def _causes(checks: Iterable[Check]) -> list[tuple[str, str, list[str]]]:
    """Each status and detail once, with the ids of the checks that share them."""
    merged: dict[tuple[str, str], list[str]] = {}
    for check in ranked(checks):
        merged.setdefault((label(check), check.detail), []).append(check.id)
    return [(status, detail, ids) for (status, detail), ids in merged.items()]


def render_page(report: Report, name: str = "page.html", **extra: Any) -> str:
    """The report's page. `name` may be a template that extends page.html, and `extra` its own variables."""
    sections = report.sections
    gate = {} if sections.get("sql") else sections.get("gate") or {}
    return template(name).render(
        report=report,
        headline=headline(report),
        badge=badge(report),
        tone=tone(report),
        causes=_causes(report.checks),
        grids=list(grids(report)),
        heat=heat_map((sections.get("weights") or {}).get("tensors", {})),
        weights=charts.weights_chart(sections.get("attribution", {}).get("rows", ())),
        gauge=charts.gauge(gate),
        histogram=charts.histogram(gate.get("differences") or ()),
        entries=charts.entries_chart(gate),
        sql=sql_view(sections.get("sql")),
        training=training_view(sections.get("training")),
        passages=passages_view(sections.get("sampling")),
        defeats=defeats_view(report),
        frame=curves,
        **extra,
    )
