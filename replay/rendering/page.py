"""A report as one self-contained HTML page. It has no scripts, and Jinja escapes all published text."""

from typing import Any

from replay.rendering import charts, curves
from replay.rendering.defeats import defeats_view
from replay.rendering.heat import heat_map
from replay.rendering.sampling import passages_view
from replay.rendering.sql import sql_view
from replay.rendering.standing import standing_view
from replay.rendering.templates import template
from replay.rendering.training import training_view
from replay.rendering.views import badge, causes, grids, headline, tone, unchecked
from replay.report import Report


def render_page(report: Report, name: str = "page.html", **extra: Any) -> str:
    """The report's page. `name` may be a template that extends page.html, and `extra` its own variables."""
    sections = report.sections
    gate = {} if sections.get("sql") else sections.get("gate") or {}
    return template(name).render(
        report=report,
        headline=headline(report),
        badge=badge(report),
        tone=tone(report),
        causes=causes(report.checks),
        every_check=causes(report.checks, every_id=True),
        unchecked=unchecked(report),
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
        standing=standing_view(sections.get("standing")),
        frame=curves,
        **extra,
    )
