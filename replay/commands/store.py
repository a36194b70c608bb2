"""`replay store list`, `verify` and `prune`."""

from typing import Annotated

from rich.console import Console

from replay.commands import shared
from replay.commands.shared import Output, option
from replay.rendering.grid import Grid
from replay.rendering.outside_text import plain
from replay.rendering.terminal import show_grid
from replay.report import Report
from replay.store import upkeep
from replay.store.store import Store
from replay.trust import Basis, Finding, conclude, nothing_to_check, skipped
from replay.wording import count, size


def list_(as_json: shared.JsonFlag = False, verbose: shared.VerboseFlag = False) -> None:
    """List the checkpoints, and each URL's versions.

    Example:
        replay store list
    """
    held, console = upkeep.listing(Store()), Console()
    if as_json:
        return shared.print_json(held)
    console.print(plain(f"{held['root']}: {size(held['bytes'])}"))
    checkpoints = [
        [each["id"][:12], size(each["bytes"]), size(each["bytes_on_disk"]), "yes" if each["complete"] else "no"]
        for each in held["checkpoints"]
    ]
    urls = [
        [each["url"], (version["sha256"] or "gone")[:12], version["first_seen"], version["last_seen"]]
        for each in held["urls"]
        for version in each["versions"]
    ]
    show_grid(console, Grid("Checkpoints, masters and adapters", ("id", "size", "on disk", "complete"), checkpoints))
    return show_grid(console, Grid("Files", ("url", "version", "first seen", "last seen"), urls), verbose)


def verify(
    repair: Annotated[bool, option("--repair", "Move damaged files aside, so that they are fetched again.")] = False,
    as_json: shared.JsonFlag = False,
) -> None:
    """Check every stored file against its hash, rebuilding those kept as patches.

    Example:
        replay store verify --repair
    """
    from replay.rendering.progress import TerminalProgress

    store = Store()
    with TerminalProgress() as progress:
        files, faults = upkeep.faults(store, progress, repair=repair)
    remedy = "set aside" if repair else "run `replay store verify --repair`"
    # The user asked about this very copy, so its damage is the subject, and not an obstacle.
    findings = [Finding(Basis.ODDITY if repair else Basis.RECORD, f"{fault}; {remedy}") for fault in faults]
    for each in upkeep.incomplete(store):
        findings.append(Finding(Basis.ODDITY, f"checkpoint {each[:12]} is incomplete: unfinished, or a file is lost"))
    checks = [conclude("store.files", [finding], proved="") for finding in findings]
    summary = f"{count(files, 'file')} read, {len(faults):,} at fault"
    if files:
        checks.append(conclude("store.read", [], summary))
    else:
        checks.append(skipped("store.read", nothing_to_check("the store is empty; check REPLAY_CACHE")))
    scope = "your own copies; a fault here says nothing of the publisher"
    sections = {"store": {"files": files, "faults": len(faults)}}
    Output(as_json).emit(Report(f"store at {store.root}", scope, tuple(checks), (f"{summary}.",), (), sections))


def prune(
    checkpoint: Annotated[list[str] | None, option("--checkpoint", "Also remove this one, for good.", "ID")] = None,
    dry_run: Annotated[bool, option("--dry-run", "Only say how much would go.")] = False,
    as_json: shared.JsonFlag = False,
) -> None:
    """Remove cached scores, unfinished downloads and dead runs' scratch. Evidence stays unless it is named.

    Example:
        replay store prune --dry-run
    """
    freed = upkeep.prune(Store(), checkpoint or (), dry_run=dry_run)
    if as_json:
        return shared.print_json({"freed_bytes": freed, "dry_run": dry_run})
    grew = f"The store grew by {size(-freed)}, as later heads had to be made whole."
    return print(grew if freed < 0 else f"{'Would free' if dry_run else 'Freed'} {size(freed)}.")
