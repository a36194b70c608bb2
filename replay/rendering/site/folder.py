"""The folder of a watch as a static site. Links are relative and nothing needs a script, so any host can serve it."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from replay.errors import explain
from replay.rendering.page import render_page
from replay.rendering.site.front import FINDINGS_IN_FEED, MEANINGS, front_view
from replay.rendering.templates import template
from replay.report import Report
from replay.store.files import write_bytes
from replay.watch.announce import finding_as_json
from replay.watch.protocol import Page
from replay.watch.state import Finding, Kind, State, Status
from replay.watch.summary import WORDS
from replay.wording import moment

_APART = (Status.AWAITED, Status.WITHHELD, Status.UNOBTAINABLE)


class SiteFolder:
    """Implements `replay.watch.protocol.Pages`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def written(self) -> set[str]:
        files = set()
        for part in ("steps", "history"):
            with suppress(FileNotFoundError):
                files |= {f"{part}/{name}" for name in os.listdir(self._folder / part)}  # noqa: PTH208
        pages = (name.removesuffix(".html") for name in files if name.endswith(".html"))
        return {page for page in pages if f"{page}.json" in files}

    def write_report(self, state: State, page: Page, report: Report) -> None:
        report, html = _report_page(state, page, report, None)
        self._write_json(page.name, _with_origin(report, page))
        self._write(f"{page.name}.html", html)

    def write_finding(self, state: State, finding: Finding, report: Report | None) -> None:
        page = Page(finding.page, finding.found_at, finding.command)
        if report:
            report, html = _report_page(state, page, report, finding)
            self._write_json(page.name, finding_as_json(state, finding) | {"report": _with_origin(report, page)})
            self._write(f"{page.name}.html", html)
            return
        self._write_json(page.name, finding_as_json(state, finding))
        written = self.written()
        subjects = [name for name in finding.subjects if name in written]
        html = template("site/finding.html").render(state=state, page=page, finding=finding, subjects=subjects)
        self._write(f"{page.name}.html", html)

    def write_front(self, state: State) -> None:
        view = front_view(state)
        entries = state.findings[::-1][:FINDINGS_IN_FEED]
        times = [
            each.resolved_at if each.kind is Kind.MISMATCH and each.resolved_at else each.found_at for each in entries
        ]
        updated_at = max(times, default=state.started_at)
        feed = template("site/feed.xml").render(state=state, entries=entries, updated_at=updated_at)
        self._write("feed.xml", feed)
        self._write("steps.html", template("site/steps.html").render(view))
        self._write("index.html", template("site/index.html").render(view))

    def write_summary(self, report: Report) -> None:
        self._write_json("report", report.to_dict())

    def _write_json(self, name: str, value: Any) -> None:
        self._write(f"{name}.json", json.dumps(value, allow_nan=False) + "\n")

    def _write(self, name: str, text: str) -> None:
        """A file that would not change keeps its time, which hosts and feed readers go by."""
        path = self._folder / name
        raw = text.encode("utf-8", "backslashreplace")
        if not path.is_file() or path.read_bytes() != raw:
            write_bytes(path, raw)


def _with_origin(report: Report, page: Page) -> dict[str, Any]:
    return report.to_dict() | {"audited_at": moment(page.audited_at), "command": page.command}


def _report_page(state: State, page: Page, report: Report, finding: Finding | None) -> tuple[Report, str]:
    """The report as it could be shown, and its page. A published figure that breaks a chart must not hide a verdict."""
    earlier = [each for each in state.findings if page.name in each.subjects]
    apart = f"{WORDS[page.status]}: {MEANINGS[page.status]}" if page.status and page.status in _APART else None
    render = partial(
        render_page, name="site/report.html", state=state, page=page, finding=finding, earlier=earlier, apart=apart
    )
    try:
        json.dumps(report.to_dict(), allow_nan=False)
        return report, render(report)
    except Exception as error:
        note = f"The figures and charts are left out: {explain(error)}."
        bare = replace(report, summary=(*report.summary, note), sections={})
        return bare, render(bare)
