"""`replay fixture record` and `check`."""

import time
from pathlib import Path
from typing import Annotated, Any

from replay.commands import shared, turn
from replay.commands.shared import Output, argument, option
from replay.errors import InputError, ReplayError
from replay.report import Report
from replay.store.files import write_bytes
from replay.trust import EXIT_NO_REPORT, Check, worst_exit_code
from replay.wording import count, printable


def record(
    epoch: Annotated[str, argument("EPOCH|ROUND", "The turn or round to freeze.")],
    folder: Annotated[
        Path | None, argument("DIR", "A new folder. Default: fixtures/turn-EPOCH or round-ROUND.")
    ] = None,
    out: Annotated[Path | None, option("--out", "The same as DIR.", "DIR")] = None,
    overrides: turn.SetFlag = None,
    head: turn.HeadFlag = None,
    reference: turn.ReferenceFlag = None,
    candidate: turn.CandidateFlag = None,
    master: turn.MasterFlag = None,
    batch: turn.BatchFlag = None,
    params: shared.ParamsFlag = None,
    threads: turn.ThreadsFlag = None,
    max_memory: turn.MemoryFlag = None,
    source: shared.SourceFlag = None,
    authority: shared.AuthorityFlag = None,
    offline: shared.OfflineFlag = False,
    as_json: shared.JsonFlag = False,
) -> None:
    """Copy a step's inputs into a folder. Pin a turn's candidate and an fp64 replay, or a round's scores and fold.

    Example:
        replay fixture record 214 fixtures/turn-214
    """
    from replay.audit import fixtures
    from replay.audit.options import Options, given_places
    from replay.publishers.protocol import Request
    from replay.publishers.protocols import protocol_of_step, read_fixture
    from replay.publishers.source import SiteChoice
    from replay.rendering.progress import TerminalProgress

    options = Options(
        given=given_places(head=head, reference=reference, candidate=candidate, master=master),
        batch=batch,
        overrides=turn.parse_set(overrides),
        settings=turn.build_settings("fp64", "cpu", threads, max_memory),
    )
    if folder and out:
        raise InputError("--out: the folder is named twice; give it once")
    choice = SiteChoice(source, authority, offline)
    with TerminalProgress() as progress:
        copier = protocol_of_step(choice, epoch).copier(choice, epoch, options, Request(params=params), progress)
        folder = folder or out or Path("fixtures") / copier.folder_name
        result = fixtures.record(copier, read_fixture, options, folder, progress)
    if as_json:
        shared.print_json({"fixture": str(folder), **copier.identity, "verdict": result.report.verdict.value})
        return
    print(f"Recorded {folder}")
    if result.mismatch:
        print(
            printable(f"This step is a mismatch, and `fixture check` will pass while it stays one. {result.mismatch}")
        )


def check(
    paths: Annotated[list[Path] | None, argument("DIR", "Searched for fixtures. Default: fixtures.")] = None,
    update: Annotated[bool, option("--update", "Accept what is found now as expected.")] = False,
    junit: shared.JunitFlag = None,
    threads: turn.ThreadsFlag = None,
    max_memory: turn.MemoryFlag = None,
    as_json: shared.JsonFlag = False,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Replay fixtures, and say at which stage each first diverges.

    Example:
        replay fixture check fixtures --junit fixtures.xml
    """
    from replay.audit import fixtures
    from replay.publishers.protocols import read_fixture
    from replay.rendering.junit import fixture_suites, junit_xml
    from replay.rendering.progress import TerminalProgress

    settings = turn.build_settings("fp64", "cpu", threads, max_memory)
    checks = []
    summary = []
    not_checked = []
    entries: list[dict[str, Any]] = []
    started = time.monotonic()
    with TerminalProgress() as progress:
        for folder in fixtures.find_fixtures(paths or [Path("fixtures")]):
            try:
                result = fixtures.check_fixture(folder, read_fixture, settings, progress, update=update)
            except ReplayError as error:
                checks.append(Check(str(folder), "skipped", str(error), undecided=True))
                entries.append({"fixture": str(folder), "error": str(error), "first_diverged": None, "differences": {}})
                continue
            stage = next(iter(result.differences), None)
            text = f"first diverges at {stage}: {result.differences[stage]}" if stage else "every stage is as recorded"
            if update:
                checks.append(Check(str(folder), "pass", f"updated; {text}"))
            else:
                checks.append(Check(str(folder), "fail" if stage else "pass", text))
            differences = {} if update else result.differences
            entries.append(
                {
                    "fixture": str(folder),
                    "first_diverged": stage,
                    "differences": differences,
                    "stages": list(result.stages),
                }
            )
            if result.mismatch and not differences:
                summary.append(f"{folder} pins a step that is a mismatch. {result.mismatch}.")
            if not result.pins_candidate:
                not_checked.append(f"the trainer's own checkpoint in {folder}, which pins none: add it with --update")
    if junit:
        write_bytes(junit, junit_xml(fixture_suites(entries), time.monotonic() - started))
    scope = "each replay against its own record"
    report = Report(
        count(len(checks), "fixture"), scope, tuple(checks), tuple(summary), tuple(not_checked), {"fixtures": entries}
    )
    codes = [{"fail": 1, "skipped": EXIT_NO_REPORT}.get(each.status, 0) for each in checks]
    Output(as_json, verbose=verbose or update).emit(report, worst_exit_code(codes))
