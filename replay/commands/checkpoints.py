"""`replay diff`."""

from functools import partial
from typing import Annotated

from replay.commands import shared
from replay.commands.shared import Output, argument, option

_PLACE = "A folder, a URL, hf://repo@revision, or a checkpoint id."


def diff(
    first: Annotated[str, argument("A", _PLACE)],
    second: Annotated[str, argument("B", _PLACE)],
    base: Annotated[str | None, option("--base", "Their common head: also compare the two updates.", "HEAD")] = None,
    source: shared.SourceFlag = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Compare two checkpoints tensor by tensor. Exit 0 if every value is equal, else 1."""
    from replay.audit.diff import compare
    from replay.publishers.affine.locate import named_checkpoint
    from replay.publishers.affine.source import Source
    from replay.rendering.progress import TerminalProgress

    output = Output(as_json, html, None, verbose)
    with TerminalProgress() as progress:
        report = compare(partial(named_checkpoint, Source(source, None, offline).open()), first, second, base, progress)
    output.emit(report)
