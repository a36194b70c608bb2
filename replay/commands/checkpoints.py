"""`replay diff`."""

from pathlib import Path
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
    """Compare two checkpoints tensor by tensor. Exit 0 if every value is equal, else 1.

    Example:
        replay diff replayed published --base head
    """
    from replay.audit.diff import compare
    from replay.checkpoints.sources import CheckpointSource, from_folder
    from replay.publishers.affine.locate import named_checkpoint
    from replay.publishers.affine.source import Source
    from replay.rendering.progress import TerminalProgress

    def find(place: str) -> CheckpointSource:
        """A folder needs no source, so a stale REPLAY_SOURCE does not stand in its way."""
        if (folder := Path(place).expanduser()).is_dir():
            return from_folder(folder)
        return named_checkpoint(Source(source, None, offline).open(), place)

    output = Output(as_json, html, None, verbose)
    with TerminalProgress() as progress:
        report = compare(find, first, second, base, progress)
    output.emit(report)
