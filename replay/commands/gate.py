"""`verify gate-reveal`, `verify ledger` and `verify grades`, for whichever protocol the source runs."""

from pathlib import Path
from typing import Annotated

from replay.commands import shared
from replay.commands.shared import Output, argument, option


def gate_reveal(
    target: Annotated[
        str | None, argument("EPOCH|ROUND|FILE", "214, r000042, latest, a reveal or a round's file.")
    ] = None,
    block_hash: shared.BlockHashFlag = None,
    hotkey: Annotated[
        str | None, option("--hotkey", "This miner's turn or entry: by default, their newest.", "SS58")
    ] = None,
    uid: shared.UidFlag = None,
    params: shared.ParamsFlag = None,
    tasks: shared.TasksFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Recompute a turn's GREEN or RED, or a round's draw, scores and winner. A loss is also explained.

    Examples:
        verify gate-reveal latest
        verify gate-reveal --uid 142 --html gate.html
    """
    from replay.publishers.gates import audit_gate
    from replay.publishers.protocol import Request
    from replay.publishers.source import SiteChoice

    output = Output(as_json, html, require, verbose)
    choice = SiteChoice(source, authority, offline, shared.parse_time(as_of))
    request = Request(block_hash or (), hotkey, uid, params, tasks)
    output.emit(audit_gate(choice, target, request))


def ledger(
    file: Annotated[Path | None, argument("FILE", "A gate.json, k1.json or mining.json, for the source's.")] = None,
    name: Annotated[
        str | None, option("--protocol", "turns or rounds. Default: the newest that has any.", "NAME")
    ] = None,
    hotkey: Annotated[str | None, option("--hotkey", "List the rounds that this miner entered.", "SS58")] = None,
    uid: shared.UidFlag = None,
    params: shared.ParamsFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Audit the whole history: lineage, verdicts or confirmations, and pay.

    Example:
        verify ledger --html ledger.html
    """
    from replay.publishers.protocol import Request
    from replay.publishers.protocols import protocol_of_history
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, require, verbose)
    choice = SiteChoice(source, authority, offline, shared.parse_time(as_of))
    protocol = protocol_of_history(choice, name, file)
    with TerminalProgress() as progress:
        report = protocol.audit_ledger(choice, file, Request(hotkey=hotkey, uid=uid, params=params), progress)
    output.emit(report)


def grades(
    target: Annotated[str, argument("EPOCH|ROUND", "A native turn, or a round.")],
    tasks: Annotated[
        Path | None, option("--tasks", "The pool's problems and answers. A turn needs it.", "FILE")
    ] = None,
    timeout: Annotated[float | None, option("--timeout", "For each answer. Default: 30.", "SECONDS")] = None,
    head: Annotated[str | None, option("--head", "A turn: a checkpoint with the tokenizer.", "DIR|URL|hf://")] = None,
    sample: Annotated[int | None, option("--sample", "A round: regrade N random replies.", "N")] = None,
    seed: Annotated[int | None, option("--seed", "For --sample. Default: a fresh random one.", "N")] = None,
    threads: Annotated[int | None, option("--threads", "How many graders. Default: the cores.", "N")] = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Regrade a native turn's maths answers, or a round's replies. Most answers need the `grades` extra.

    Examples:
        verify grades r000002 --sample 200
        verify grades 214 --tasks tasks.json
    """
    from replay.engine.settings import Settings
    from replay.publishers.protocol import Request
    from replay.publishers.protocols import protocol_of_step
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, require, verbose)
    choice = SiteChoice(source, authority, offline)
    workers = Settings(threads=threads).cpu_threads
    request = Request(tasks=tasks, head=head, sample=sample, seed=seed, threads=workers, timeout=timeout)
    with TerminalProgress() as progress:
        report = protocol_of_step(choice, target).audit_grades(choice, target, request, progress)
    output.emit(report)
