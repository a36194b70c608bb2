"""`replay watch`: joins the publishers to the watch, and the watch to its site."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from replay.commands import shared, turn
from replay.commands.archive import MAX_INTERVAL_SECONDS
from replay.commands.shared import option
from replay.errors import InputError, explain
from replay.progress import Progress
from replay.wording import printable, redact

if TYPE_CHECKING:
    from replay.audit.options import Options
    from replay.publishers.source import SiteChoice
    from replay.watch.desk import Orders
    from replay.watch.summary import Summary

AUDITING_SECONDS = 600.0
"""A watch that runs on breaks off a long backlog this often, to archive what would otherwise be taken down."""


def watch(
    out: Annotated[Path, option("--out", "The folder of the site, which also holds what the watch remembers.", "DIR")],
    once: Annotated[bool, option("--once", "Make one visit, and end with its exit code.")] = False,
    depth: Annotated[str, option("--depth", "documents, weights (the default) or full.", "DEPTH")] = "weights",
    interval: Annotated[float, option("--interval", "Between visits. Default: 300.", "SECONDS")] = 300.0,
    on_finding: Annotated[
        str | None, option("--on-finding", "Run this for each new finding, with JSON on its stdin.", "COMMAND")
    ] = None,
    acknowledge: Annotated[
        list[str] | None,
        option("--acknowledge", "Close a finding. No visit follows, unless with --once.", "NUMBER|all"),
    ] = None,
    quiet: Annotated[
        bool, option("--quiet", "Print only a visit with a new finding, or an exit code other than 0.")
    ] = False,
    precision: turn.PrecisionFlag = "fp32",
    device: turn.DeviceFlag = "cpu",
    threads: turn.ThreadsFlag = None,
    max_memory: turn.MemoryFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    as_json: shared.JsonFlag = False,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Archive, audit all that is new or changed, and keep a static site of the results.

    With --once, the exit code is 1 while a mismatch is open, 2 if the site cannot be read or its protocol is unknown,
    and 3 while a step cannot be decided, or on the visit that finds an edit or a deletion.

    Examples:
        replay watch --out site --once
        replay watch --out site --on-finding 'cat >> findings.jsonl'
        replay watch --out site --acknowledge all
    """
    from replay.audit.options import Options
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress
    from replay.watch.visit import require_usable, visit

    if not 0 < interval < MAX_INTERVAL_SECONDS:
        raise InputError("--interval: give a number of seconds above 0")
    out = out.expanduser()
    options = Options(depth, settings=turn.build_settings(precision, device, threads, max_memory))
    if acknowledge:
        _acknowledge(out, acknowledge, is_shown=not once, as_json=as_json)
        if not once:
            return
    orders = _orders(out, SiteChoice(source, authority, fresh=True), options, require or [], on_finding)
    require_usable(out, orders.origin)
    if options.replays and options.settings.on_gpu:
        from replay.engine.machine import prototype

        prototype(options.settings)  # Refuses a missing GPU, which would otherwise leave every step undecided.

    def visit_and_show(seconds: float | None, *, always: bool) -> "Summary":
        with TerminalProgress() as progress:
            summary = visit(orders, Progress() if quiet else progress, seconds)
        is_routine = not summary.exit_code and not summary.has_new_findings
        if (always or summary.has_news) and not (quiet and is_routine):
            _show(summary, out, as_json=as_json, verbose=verbose)
        return summary

    if once:
        raise typer.Exit(visit_and_show(None, always=True).exit_code)
    is_first = True
    while True:
        try:
            has_backlog = visit_and_show(AUDITING_SECONDS, always=is_first).has_backlog
            is_first = False
        except Exception as error:
            has_backlog = False
            TerminalProgress().note(f"{redact(explain(error))} (trying again in {interval:g} s)")
        if not has_backlog:
            time.sleep(interval)


def _orders(out: Path, choice: "SiteChoice", options: "Options", require: list[str], command: str | None) -> "Orders":
    from replay.publishers.protocols import PROTOCOLS
    from replay.publishers.source import LIVE_SITE, MANIFESTS
    from replay.rendering.site.folder import SiteFolder
    from replay.sources.links import is_url
    from replay.sources.site import origin_of
    from replay.store.store import Store
    from replay.watch.desk import Orders

    Store()  # Refuses a store of a later format, before anything is written.
    place = str(choice.named or LIVE_SITE).strip()
    origin = origin_of(place)
    orders = Orders(
        folder=out,
        origin=origin,
        place=origin if is_url(place) else str(Path(place).expanduser().resolve()),
        authority=choice.authority,
        open_site=lambda: choice.site(archiving=True),
        manifests=MANIFESTS,
        protocols=lambda: [protocol.watched(choice) for protocol in PROTOCOLS],
        pages=SiteFolder(out),
        options=options,
        require=require,
        on_finding=command,
    )
    orders.protocols()  # Refuses a malformed --authority.
    return orders


def _acknowledge(out: Path, names: list[str], *, is_shown: bool, as_json: bool) -> None:
    from replay.rendering.progress import TerminalProgress
    from replay.rendering.site.folder import SiteFolder
    from replay.watch.visit import acknowledge_findings

    findings = acknowledge_findings(out, names, SiteFolder(out), TerminalProgress())
    if is_shown and as_json:
        shared.print_json({"acknowledged": [finding.number for finding in findings]})
    elif not as_json:
        lines = [f"Acknowledged finding {finding.number}: {finding.title}" for finding in findings]
        print("\n".join(map(printable, lines)) or "Nothing to acknowledge: it is closed already, or none is open.")


def _show(summary: "Summary", out: Path, *, as_json: bool, verbose: bool) -> None:
    from replay.rendering.site.terminal import show_visit

    if as_json:
        shared.print_json(summary.report.to_dict())
    else:
        show_visit(Console(), summary, out, verbose=verbose)
    for error in summary.errors:
        print(f"error: {printable(error)}", file=sys.stderr, flush=True)
