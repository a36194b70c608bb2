"""`verify sampling`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from replay.commands import shared, turn
from replay.commands.shared import Output, argument, option

_COPIES = "Your own copies"


def sampling(
    target: Annotated[str, argument("EPOCH|ROUND", "214, r000042 or latest.")],
    sample: Annotated[
        int | None, option("--sample", "Test N random texts of each batch, stage or file of replies.", "N")
    ] = None,
    seed: Annotated[int | None, option("--seed", "For --sample. Default: a fresh random one.", "N")] = None,
    params: shared.ParamsFlag = None,
    head: Annotated[str | None, option("--head", "The head. For a round, a folder.", "DIR|URL|hf://", _COPIES)] = None,
    batch: Annotated[Path | None, option("--batch", "A withheld batch, or a loser's own.", "FILE", _COPIES)] = None,
    adapter: Annotated[str | None, option("--adapter", "A round: the winner's adapter.", "DIR", _COPIES)] = None,
    master: Annotated[str | None, option("--master", "A round: an fp32 master to fold from.", "DIR", _COPIES)] = None,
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
    """Did the head sample this batch, and the models named these replies? It runs them, and never accuses.

    Example:
        verify sampling 214 --sample 8
    """
    from replay.audit.options import Options, given_places
    from replay.audit.sampling.audit import audit_sampling
    from replay.engine.launch import leading
    from replay.publishers.protocol import Request
    from replay.publishers.protocols import protocol_of_step
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    given = given_places(head=head, master=master, adapter=adapter)
    asked = turn.build_settings(precision, device, threads, max_memory)
    options = Options("full", given, batch, sample=sample, seed=seed, settings=asked)
    output = Output(as_json, html, require, verbose)
    choice = SiteChoice(source, authority, offline, shared.parse_time(as_of))
    with leading(asked) as settings, TerminalProgress() as progress:
        if settings is None:
            return
        protocol = protocol_of_step(choice, target)
        step = protocol.describe(choice, target, replace(options, sample=None), Request(params=params), progress)
        report = audit_sampling(step, replace(options, settings=settings), progress)
    output.emit(report)
