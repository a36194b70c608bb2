"""The `replay` and `verify` programs. Each command imports its audit when it runs, so that none waits for torch."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from replay.commands import (
    archive,
    checkpoints,
    demo,
    fixture,
    gate,
    preview,
    rounds,
    sampling,
    sql,
    step,
    store,
    turn,
    watch,
)
from replay.commands.help import Command, Group
from replay.commands.streams import forgiving_streams
from replay.errors import ReplayError, explain
from replay.trust import EXIT_NO_REPORT
from replay.version import __version__
from replay.wording import printable, redact

EXIT_INTERRUPTED = 130


def _group(text: str, *examples: str) -> typer.Typer:
    return typer.Typer(
        cls=Group,
        help="\n".join([text, "", "Examples:", *examples]),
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


verify_app = _group(
    "Recompute what a publisher claims. Only `sampling` runs a model.",
    "verify gate-reveal latest",
    "verify ledger",
    "verify sql mine.json --gold dev.json --databases dbs",
)
replay_app = _group(
    "Replay and audit GRPO training steps. Exit: 0 passed, 1 mismatch, 2 no report, 3 inconclusive.",
    "replay demo",
    "replay round latest --depth documents",
    "replay step records",
)
fixture_app = _group(
    "Freeze an audited turn or round as a regression fixture, and check fixtures.",
    "replay fixture record 214",
    "replay fixture check",
)
store_app = _group(
    "List, verify and prune the store (REPLAY_CACHE).", "replay store list", "replay store prune --dry-run"
)

for app, commands in (
    (
        replay_app,
        (
            watch.watch,
            rounds.round_,
            turn.turn,
            step.step,
            preview.preview,
            rounds.head,
            demo.demo,
            checkpoints.diff,
            archive.archive,
            turn.doctor,
        ),
    ),
    (verify_app, (gate.gate_reveal, gate.ledger, gate.grades, sampling.sampling, sql.sql, sql.gold_cache, sql.bundle)),
    (fixture_app, (fixture.record, fixture.check)),
    (store_app, (store.list_, store.verify, store.prune)),
):
    for command in commands:
        app.command(command.__name__.rstrip("_").replace("_", "-"), cls=Command)(command)
for app in (replay_app, verify_app):
    app.callback(cls=Group, help=app.info.help)(_top)
for name, app in (("fixture", fixture_app), ("store", store_app), ("verify", verify_app)):
    replay_app.add_typer(app, name=name)


def _exit_code(app: typer.Typer, name: str, arguments: Sequence[str] | None) -> int:
    """Only a command chooses a verdict's code. typer, rich and others also exit, with 1, when they meet trouble."""
    try:
        app(args=arguments, prog_name=name)
    except SystemExit as stop:
        reason = stop.__context__
        if isinstance(reason, typer.Exit):
            return reason.exit_code
        if stop.code == EXIT_NO_REPORT:
            return EXIT_NO_REPORT
        if isinstance(reason, typer.Abort):
            raise ReplayError("stopped, because an input ended too soon; check it and run the command again") from stop
        raise (reason or stop) from None
    return 0


def run(app: typer.Typer, name: str, arguments: Sequence[str] | None = None) -> int:
    """Whatever goes wrong ends in one line and exit 2. Python's own exit 1 would read as a mismatch."""
    with forgiving_streams():
        try:
            code = _exit_code(app, name, arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            code = EXIT_INTERRUPTED
        except BaseException as error:
            if os.environ.get("REPLAY_DEBUG"):
                import traceback

                traceback.print_exc()
            print(f"error: {printable(redact(explain(error)))}", file=sys.stderr, flush=True)
            return EXIT_NO_REPORT
        if code == EXIT_INTERRUPTED:
            print("Interrupted. The same command goes on from what was finished.", file=sys.stderr, flush=True)
        return code


def _exit(code: int) -> NoReturn:
    gc.freeze()  # Python's last search for garbage would take a tenth of a quick audit's time.
    sys.exit(code)


def replay() -> None:
    """The `replay` program."""
    _exit(run(replay_app, "replay"))


def verify() -> None:
    """The `verify` program."""
    _exit(run(verify_app, "verify"))
