"""Handing a finding to the user's own command, as JSON on its standard input. No published text enters the command."""

import json
import subprocess
import tempfile
from contextlib import suppress
from typing import Any

import psutil

from replay.errors import ReplayError
from replay.watch.state import Finding, State
from replay.wording import moment

SCHEMA = "replay-finding-v1"
COMMAND_SECONDS = 60
_STDERR = 2


class CommandError(ReplayError):
    """The user's command did not take a finding."""


def finding_as_json(state: State, finding: Finding) -> dict[str, Any]:
    """As the command gets it, and as reports list it."""
    return {
        "schema": SCHEMA,
        "number": finding.number,
        "id": state.guid(finding),
        "kind": finding.kind.value,
        "title": finding.title,
        "details": finding.details,
        "source": state.source,
        "found_at": moment(finding.found_at),
        "page": f"{finding.page}.html",
        "subjects": finding.subjects,
        "command": finding.command,
        "archived_command": finding.archived_command,
    }


def announce(command: str, state: State, finding: Finding) -> None:
    """Run the command in a shell. Its output goes to stderr, since stdout is the report's."""
    # A file, unlike a pipe, need not be read for the command to end.
    with tempfile.TemporaryFile() as message:
        message.write(json.dumps(finding_as_json(state, finding)).encode() + b"\n")
        message.seek(0)
        process = psutil.Popen(command, shell=True, stdin=message, stdout=_STDERR)
    try:
        code = process.wait(COMMAND_SECONDS)
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.Error):
                each.kill()
        process.wait()
        raise CommandError(_failure(finding, f"took over {COMMAND_SECONDS} s")) from None
    if code:
        raise CommandError(_failure(finding, f"exited with {int(code)}"))


def _failure(finding: Finding, what: str) -> str:
    return f"--on-finding: the command {what} on finding {finding.number}; mend it, and the next visit sends it again"
