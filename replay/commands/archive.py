"""`replay archive`: joins a publisher to the archive, for one visit, a watch or an export."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from replay.commands import shared
from replay.commands.shared import Output, option
from replay.errors import InputError, SourceError
from replay.report import Report

MAX_INTERVAL_SECONDS = 1e6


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
    """Save what the site publishes now, head included, and report what changed or vanished.

    Examples:
        replay archive
        replay archive --export mirror
    """
    from replay.archive.audit import Archiver
    from replay.archive.combined import Combined
    from replay.archive.export import export as write_mirror
    from replay.publishers.protocols import PROTOCOLS, protocols_to_archive
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, require, verbose)
    if not 0 < interval < MAX_INTERVAL_SECONDS or (watch and offline):
        raise InputError("--watch needs the source, and an --interval of more than 0 seconds")
    if offline and not export:
        raise InputError("--offline: an archive needs the source; add --export DIR to write out what is stored")
    progress = TerminalProgress()
    archiver = Archiver(progress)
    openers = {protocol: protocol.archive() for protocol in PROTOCOLS}

    def opened(choice: SiteChoice) -> Combined:
        """The protocol is told anew on each visit, since a site may change it during a watch."""
        return Combined([openers[protocol](choice) for protocol in protocols_to_archive(choice)])

    def save() -> Report:
        if offline:
            return Report("export", "what the store holds", (), sections={"archive": None})
        return archiver.visit(opened(SiteChoice(source, authority)))

    def with_export(report: Report, folder: Path) -> Report:
        exported = write_mirror(opened(SiteChoice(source, authority, offline=True)), folder, progress)
        return replace(
            report,
            checks=(*report.checks, exported),
            summary=(*report.summary, exported.detail),
        )

    def visit() -> Report:
        with progress:
            report = save()
            if export and (not watch or archiver.has_news):
                report = with_export(report, export)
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
