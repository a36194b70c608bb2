"""`verify gate-reveal`, `verify ledger` and `verify grades`."""

from pathlib import Path
from typing import Annotated

from replay.commands import shared
from replay.commands.shared import Output, argument, option
from replay.report import Report


def gate_reveal(
    target: Annotated[str, argument("EPOCH|FILE", "An epoch, latest, a reveal or a round's file.")],
    block_hash: Annotated[str | None, option("--block-hash", "Era D: your own reading of the chain.", "HEX")] = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Recompute a GREEN or RED decision."""
    from replay.publishers.affine.gate.audit import audit_target
    from replay.publishers.affine.source import Source

    output = Output(as_json, html, require, verbose)
    output.emit(audit_target(target, Source(source, authority, offline, shared.parse_time(as_of)), block_hash))


def ledger(
    file: Annotated[Path | None, argument("[FILE]", "A gate.json or k1.json. Default: the source's files.")] = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_of: shared.AsOfFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Audit the whole history: lineage, verdicts, queue and pay."""
    from replay.publishers.affine.ledger.audit import audit_ledger
    from replay.publishers.affine.source import Source
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, require, verbose)
    site = Source(source, authority, offline, shared.parse_time(as_of))
    with TerminalProgress() as progress:
        report = site.judge(lambda site: audit_ledger(site, file, progress))
    output.emit(report)


def grades(
    epoch: Annotated[str, argument("EPOCH", "A native turn.")],
    tasks: Annotated[Path, option("--tasks", "The pool's problems and answers.", "FILE")],
    timeout: Annotated[float, option("--timeout", "For each answer. Default: 30.", "SECONDS")] = 30.0,
    head: Annotated[str | None, option("--head", "A checkpoint with the tokenizer.", "DIR|URL|hf://")] = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Regrade a native turn's maths answers. Needs the `grades` extra."""
    from replay.publishers.affine.grades import audit_grades
    from replay.publishers.affine.source import Source
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, require, verbose)

    def audit(site: Source) -> Report:
        publisher = site.open()
        return audit_grades(publisher, publisher.resolve(epoch), tasks, head, timeout, progress)

    with TerminalProgress() as progress:
        report = Source(source, authority, offline).judge(audit)
    output.emit(report)
