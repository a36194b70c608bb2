"""Options that several commands take, and how a report leaves the program."""

import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from replay.errors import InputError
from replay.rendering import terminal
from replay.report import Report
from replay.store.files import nearest_existing, write_bytes
from replay.wording import brief

_SOURCE, _OUTPUT = "Source", "Output"


def option(name: str, text: str, metavar: str | None = None, panel: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


SourceFlag = Annotated[
    str | None, option("--source", "The site. Default: REPLAY_SOURCE, else https://affine.io.", "URL|DIR", _SOURCE)
]
AuthorityFlag = Annotated[str | None, option("--authority", "The publisher's public key.", "HEX", _SOURCE)]
UnusedAuthorityFlag = Annotated[str | None, typer.Option("--authority", hidden=True)]
"""Rounds are not signed. The flag is taken so that one line of options serves for both protocols."""
BlockHashFlag = Annotated[
    list[str] | None, option("--block-hash", "Your own reading of the chain. For a round, it may repeat.", "HEX")
]
HotkeyFlag = Annotated[str | None, option("--hotkey", "Put this miner's entry of a round first.", "SS58")]
UidFlag = Annotated[int | None, option("--uid", "The same, by UID.", "N")]
ParamsFlag = Annotated[Path | None, option("--params", "A round's past params, such as a saved mining.json.", "FILE")]
TasksFlag = Annotated[Path | None, option("--tasks", "Bodies of a round's tasks that the site lacks.", "FILE")]
OfflineFlag = Annotated[bool, option("--offline", "Work from the store alone.", panel=_SOURCE)]
AsOfFlag = Annotated[str | None, option("--as-of", "Use the store's copies as of this time.", "ISO-TIME", _SOURCE)]
JsonFlag = Annotated[bool, option("--json", "Print one JSON object, and nothing else.", panel=_OUTPUT)]
HtmlFlag = Annotated[Path | None, option("--html", "Also write a self-contained page.", "FILE", _OUTPUT)]
RequireFlag = Annotated[
    list[str] | None, option("--require", "Inconclusive if this check is skipped.", "CHECK_ID", _OUTPUT)
]
JunitFlag = Annotated[Path | None, option("--junit", "Also write JUnit XML.", "FILE", _OUTPUT)]
VerboseFlag = Annotated[bool, option("--verbose", "List every check and every row.", panel=_OUTPUT)]


def parse_size(text: str | None, flag: str) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    number = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")) if match else 0
    if number < 10**6:
        raise InputError(f"{flag}: {brief(text)!r} is not a usable size; write it as 8GB or 512MiB")
    return number


def parse_time(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"--as-of: {brief(text)!r} is not a time; write it as 2026-11-01T12:00:00Z") from None
    # Times are shown to the second, so one names the whole of that second.
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + (0 if moment.microsecond else 0.999999)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def require_writable(file: Path | None, flag: str) -> None:
    """Refuse a place for a result before the work is done, and not after."""
    if file is None:
        return
    folder = nearest_existing(file.parent)
    if file.is_dir() or not folder.is_dir():
        raise InputError(f"{file}: a file cannot be written there; give {flag} a file name")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{file}: no permission to write in {folder}; give {flag} another place")


@dataclass(frozen=True)
class Output:
    as_json: bool = False
    html: Path | None = None
    require: list[str] | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        require_writable(self.html, "--html")

    def show(self, report: Report) -> Report:
        """Print the report and write its page. Returns it with --require applied."""
        from replay.audit.reporting import finished

        return self._print(finished(report, self.require or ()))

    def _print(self, report: Report) -> Report:
        try:
            if self.as_json:
                print_json(report.to_dict())
            else:
                terminal.show(Console(), report, verbose=self.verbose)
        finally:
            self.write_page(report)
        return report

    def write_page(self, report: Report) -> None:
        """Write the --html page, if one was asked for."""
        if self.html is None:
            return
        from replay.rendering.page import render_page

        page = render_page(report).encode("utf-8", "backslashreplace")
        try:
            write_bytes(self.html, page)
        except OSError as error:
            raise InputError(f"{self.html}: cannot be written ({error.strerror}); give --html another place") from error

    def emit_finished(self, report: Report) -> NoReturn:
        """For a report that already says what was required and what was not checked."""
        raise typer.Exit(self._print(report).exit_code)

    def emit(self, report: Report, exit_code: int | None = None) -> NoReturn:
        """Show the report, and end the command with its exit code or the one given."""
        report = self.show(report)
        raise typer.Exit(report.exit_code if exit_code is None else exit_code)
