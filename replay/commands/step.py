"""`replay step`."""

import time
from pathlib import Path
from typing import Annotated

from replay.commands import shared, turn
from replay.commands.shared import Output, argument, option
from replay.errors import ReplayError
from replay.store.files import write_bytes
from replay.wording import redact

_COMPARISON = "Regression test"


def step(
    path: Annotated[Path, argument("PATH", "A folder that replay.record_trl wrote, or one step in it.")],
    against: Annotated[
        Path | None, option("--against", "Compare with this earlier record. Exit 1 if it differs.", "OLD", _COMPARISON)
    ] = None,
    tolerance: Annotated[
        float, option("--tolerance", "The relative gap that is still the same. Default: 0.", "SHARE", _COMPARISON)
    ] = 0.0,
    depth: turn.DepthFlag = "full",
    base: Annotated[
        str | None, option("--base", "The model that the run started from, if it moved.", "DIR|hf://")
    ] = None,
    strict: Annotated[
        bool, option("--strict", "Hold an unknown TRL, or a config with fields of its own, to the rules that we know.")
    ] = False,
    offline: Annotated[bool, option("--offline", "Take a Hub model from its cache alone.")] = False,
    precision: turn.PrecisionFlag = "fp32",
    device: turn.DeviceFlag = "cpu",
    threads: turn.ThreadsFlag = None,
    max_memory: turn.MemoryFlag = None,
    as_json: shared.JsonFlag = False,
    html: shared.HtmlFlag = None,
    junit: shared.JunitFlag = None,
    require: shared.RequireFlag = None,
    verbose: shared.VerboseFlag = False,
) -> None:
    """Audit steps recorded from your own trainer, or compare them with an earlier run's.

    Examples:
        replay step record
        replay step new-record --against record --junit steps.xml
    """
    from replay.audit.options import Options, given_places
    from replay.recorded import judge_records
    from replay.rendering.junit import junit_xml, step_suites, unreadable
    from replay.rendering.progress import TerminalProgress

    settings = turn.build_settings(precision, device, threads, max_memory)
    options = Options(depth, given_places(base=base), settings=settings)
    output = Output(as_json, html, verbose=verbose)
    shared.require_writable(junit, "--junit")
    started = time.monotonic()
    try:
        with TerminalProgress() as progress:
            report = judge_records(
                path,
                against,
                options,
                progress,
                tolerance=tolerance,
                strict=strict,
                offline=offline,
                require=require or (),
            )
    except ReplayError as error:
        if junit:  # Or CI would show the last run's results.
            write_bytes(junit, junit_xml(unreadable(str(path), redact(str(error))), time.monotonic() - started))
        raise
    if junit:
        write_bytes(junit, junit_xml(step_suites(report), time.monotonic() - started))
    output.emit_finished(report)
