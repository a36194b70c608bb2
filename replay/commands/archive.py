"""`replay archive`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from replay.commands import shared
from replay.commands.shared import Output, option
from replay.errors import InputError, SourceError
from replay.report import Report


def archive(
    watch: Annotated[bool, option("--watch", "Visit again and again, until stopped.")] = False,
    interval: Annotated[float, option("--interval", "Between visits. Default: 60.", "SECONDS")] = 60.0,
    export: Annotated[Path | None, option("--export", "Also write a mirror that --source can read.", "DIR")] = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Save what the site publishes now, head included, and report what changed or vanished."""
    from replay.archive.audit import Archiver
    from replay.archive.export import export as write_mirror
    from replay.publishers.affine.source import Source
    from replay.rendering.progress import TerminalProgress

    output, site = Output(as_json, html, require, verbose), Source(source, authority, offline)
    if not 0 < interval < 1e6 or (watch and offline):
        raise InputError("--watch needs the source, and an --interval of more than 0 seconds")
    archiver = Archiver(site, progress := TerminalProgress())

    def visit() -> Report:
        with progress:
            report = (
                Report("export", "what the store holds", (), sections={"archive": None})
                if offline and export
                else archiver.visit()
            )
            if export and (offline or not watch or archiver.has_news):
                exported = write_mirror(replace(site, offline=True).open(), export, progress)
                report = replace(report, checks=(*report.checks, exported), summary=(*report.summary, exported.detail))
        return report

    if not watch:
        output.emit(visit())
    while True:
        try:
            report = visit()
            if archiver.has_news:
                output.show(report)
        except SourceError as error:
            progress.note(f"{error} (trying again in {interval:g} s)")
        time.sleep(interval)
