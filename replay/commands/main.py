"""The `replay` and `verify` programs. Each command imports its audit when it runs, so that none waits for torch."""

import errno
import io
import os
import sys
from collections.abc import Sequence

import typer

from replay.commands import archive, checkpoints, demo, fixture, gate, sql, step, store, turn
from replay.errors import ReplayError
from replay.trust import EXIT_NO_REPORT
from replay.version import __version__
from replay.wording import printable, redact


def _group(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"grpo-replay {__version__}")
        raise typer.Exit


def _top(version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
    """Holds the options that come before any command."""


verify_app = _group("Recompute what a publisher claims, with no model.")
replay_app = _group("Replay and audit GRPO training steps. Exit: 0 passed, 1 mismatch, 2 no report, 3 inconclusive.")
fixture_app = _group("Freeze an audited turn as a regression fixture, and check fixtures.")
store_app = _group("List, verify and prune the store (REPLAY_CACHE).")

for app, commands in (
    (replay_app, (turn.turn, step.step, demo.demo, checkpoints.diff, archive.archive, turn.doctor)),
    (verify_app, (gate.gate_reveal, gate.ledger, gate.grades, sql.sql, sql.gold_cache, sql.bundle)),
    (fixture_app, (fixture.record, fixture.check)),
    (store_app, (store.list_, store.verify, store.prune)),
):
    for command in commands:
        app.command(command.__name__.rstrip("_").replace("_", "-"))(command)
for app in (replay_app, verify_app):
    app.callback(help=app.info.help)(_top)
for name, app in (("fixture", fixture_app), ("store", store_app), ("verify", verify_app)):
    replay_app.add_typer(app, name=name)


def _explain(error: BaseException) -> str:
    if isinstance(error, ReplayError):
        return str(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error):
        return "out of memory; give a smaller --max-memory and run the same command again"
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some disk and run the same command again" if full else "check the path and its permissions"
        return f"{error.filename or 'a file'}: {error.strerror or error}; {remedy}"
    return f"a fault in grpo-replay ({type(error).__name__}: {error}); set REPLAY_DEBUG=1 for details, and report it"


def run(app: typer.Typer, name: str, arguments: Sequence[str] | None = None) -> int:
    """Whatever goes wrong ends in one line and exit 2. Python's own exit 1 would read as a mismatch."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args=arguments, prog_name=name)
    except SystemExit as stop:
        if stop.code == 130:
            print("Interrupted. The same command goes on from what was finished.", file=sys.stderr)
        return int(stop.code or 0)
    except Exception as error:
        if os.environ.get("REPLAY_DEBUG"):
            import traceback

            traceback.print_exc()
        print(f"error: {printable(redact(_explain(error)))}", file=sys.stderr)
        return EXIT_NO_REPORT
    return 0


def replay() -> None:
    sys.exit(run(replay_app, "replay"))


def verify() -> None:
    sys.exit(run(verify_app, "verify"))
