"""`replay round` and `replay head`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from replay.commands import shared, turn
from replay.commands.shared import Output, argument, option
from replay.errors import InputError

_COPIES = "Your own copies"
HeadFlag = Annotated[str | None, option("--head", "A head's folder, for its small files or all of it.", "DIR", _COPIES)]
MasterFlag = Annotated[str | None, option("--master", "An earlier head's fp32 master, to fold from.", "DIR", _COPIES)]


def round_(
    target: Annotated[
        str | None, argument("ROUND", "r000042, 42, latest, or a range such as 40..45. Default: the miner's newest.")
    ] = None,
    depth: turn.DepthFlag = "full",
    updates: turn.UpdatesFlag = None,
    out: Annotated[Path | None, option("--out", "Save the replayed adapter here, for PEFT.", "DIR")] = None,
    hotkey: shared.HotkeyFlag = None,
    uid: shared.UidFlag = None,
    block_hash: shared.BlockHashFlag = None,
    since_last: Annotated[bool, option("--since-last", "Audit what is new, and retry what was undecided.")] = False,
    params: shared.ParamsFlag = None,
    tasks: shared.TasksFlag = None,
    batch: Annotated[
        Path | None, option("--batch", "Your own entry's batch, or the winner's if it is not served.", "FILE", _COPIES)
    ] = None,
    adapter: Annotated[str | None, option("--adapter", "The winner's adapter.", "DIR", _COPIES)] = None,
    head: HeadFlag = None,
    master: MasterFlag = None,
    precision: turn.PrecisionFlag = "fp32",
    device: turn.DeviceFlag = "cpu",
    threads: turn.ThreadsFlag = None,
    max_memory: turn.MemoryFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.UnusedAuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Audit one round of the LoRA protocol, or a range of them. Ask `replay doctor` first: depth full is costly.

    Examples:
        replay round latest --depth weights
        replay round 2..5 --depth documents --html rounds.html
        replay round --uid 142 --depth documents
    """
    from replay.audit.audit import audit_step
    from replay.audit.options import Options, given_places
    from replay.audit.ranges import audit_range
    from replay.engine.launch import leading
    from replay.publishers.affine_lora.protocol import Rounds
    from replay.publishers.gates import newest_round_of
    from replay.publishers.miner import NamedMiner
    from replay.publishers.protocol import Request
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    given = given_places(head=head, master=master, adapter=adapter)
    asked = turn.build_settings(precision, device, threads, max_memory)
    options = Options(depth, given, batch, out, settings=asked, updates=updates)
    request = Request(block_hash or (), hotkey, uid, params, tasks)
    output = Output(as_json, html, require, verbose)
    choice = SiteChoice(source, authority, offline, shared.parse_time(as_of))
    if target is None and not since_last:
        miner = NamedMiner(hotkey, uid)
        if not miner.is_named:
            raise InputError(
                "ROUND is missing; give one such as r000042, latest or 40..45, or use --hotkey or --since-last"
            )
        target = newest_round_of(choice, miner)
    exit_code = None
    with leading(asked) as settings, TerminalProgress() as progress:
        if settings is None:
            return
        options = replace(options, settings=settings)
        if since_last or ".." in str(target):
            if out or batch or adapter or block_hash or hotkey is not None or uid is not None:
                raise InputError(
                    "--out, --batch, --adapter, --block-hash, --hotkey and --uid are for one round; "
                    "name a round, not a range"
                )
            first, _, last = (target or "").partition("..")
            series = Rounds().series(choice, first, last, request, progress)
            report, exit_code = audit_range(series, options, require or (), progress, since_last=since_last)
            output = replace(output, require=None)
        else:
            report = audit_step(Rounds().describe(choice, str(target), options, request, progress), options, progress)
    output.emit(report, exit_code)


def head(
    out: Annotated[Path, option("--out", "A new or empty folder.", "DIR")],
    version: Annotated[str, argument("VERSION", "latest (the default), genesis, a round, or a version_id.")] = "latest",
    own_head: HeadFlag = None,
    master: MasterFlag = None,
    threads: turn.ThreadsFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.UnusedAuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Rebuild a head of the LoRA protocol from a checkpoint and the later adapters, and check it by hash.

    Examples:
        replay head --out head
        replay head r000002 --out old-head
    """
    from replay.audit.adapter.head import rebuild_head
    from replay.audit.options import given_places, require_empty
    from replay.engine.settings import Settings
    from replay.publishers.affine_lora.protocol import Rounds
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, require, verbose)
    require_empty(out)
    workers = Settings(threads=threads).cpu_threads
    choice = SiteChoice(source, authority, offline, shared.parse_time(as_of))
    with TerminalProgress() as progress:
        wanted = Rounds().wanted_head(choice, version, given_places(head=own_head, master=master), progress)
        report = rebuild_head(wanted, out, workers, progress)
    output.emit(report)
