"""`replay preview`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from replay.commands import shared, turn
from replay.commands.shared import Output, argument, option

_PLACE, _COPIES = "DIR|URL|hf://", "Your own copies"


def preview(
    batch: Annotated[Path, argument("BATCH", "The file that you would upload.")],
    depth: Annotated[
        str | None, option("--depth", "documents (the default) runs no model; full also trains.", "DEPTH")
    ] = None,
    at: Annotated[
        str | None, option("--at", "Use a past round's or turn's rules and head, not today's.", "ROUND|EPOCH")
    ] = None,
    out: Annotated[Path | None, option("--out", "Train, and save the adapter or the candidate here.", "DIR")] = None,
    hotkey: Annotated[str | None, option("--hotkey", "The hotkey that will submit it.", "SS58")] = None,
    params: shared.ParamsFlag = None,
    tasks: shared.TasksFlag = None,
    overrides: turn.SetFlag = None,
    head: Annotated[
        str | None, option("--head", "The head. Its tokenizer is enough for admission.", _PLACE, _COPIES)
    ] = None,
    reference: turn.ReferenceFlag = None,
    master: turn.MasterFlag = None,
    precision: turn.PrecisionFlag = "fp32",
    device: turn.DeviceFlag = "cpu",
    threads: turn.ThreadsFlag = None,
    max_memory: turn.MemoryFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Say whether a batch would be admitted, and what training on it would do. Nothing is uploaded.

    Examples:
        replay preview batch.json
        replay preview batch.json --depth full --out trained
    """
    from replay.audit.options import Options, given_places
    from replay.audit.preview.audit import preview as preview_proposal
    from replay.engine.launch import leading
    from replay.publishers.protocol import Request
    from replay.publishers.protocols import present_protocol, protocol_of_step
    from replay.publishers.source import SiteChoice
    from replay.publishers.submission import Submission
    from replay.rendering.progress import TerminalProgress

    options = Options(
        depth=depth or ("full" if out else "documents"),
        given=given_places(head=head, reference=reference, master=master),
        out=out,
        overrides=turn.parse_set(overrides),
        settings=turn.build_settings(precision, device, threads, max_memory),
    )
    output = Output(as_json, html, require, verbose)
    request = Request(hotkey=hotkey, params=params, tasks=tasks)
    # A cache's copy of yesterday's params could refuse a sound batch.
    choice = SiteChoice(source, authority, offline, shared.parse_time(as_of), fresh=True)
    with leading(options.settings) as settings, TerminalProgress() as progress:
        if settings is None:
            return
        options = replace(options, settings=settings)
        submission = Submission.read(batch)
        protocol = present_protocol(choice) if at is None else protocol_of_step(choice, at)
        proposal = protocol.propose(choice, submission, at, options, request, progress)
        report = preview_proposal(proposal, options, progress)
    output.emit(report)
