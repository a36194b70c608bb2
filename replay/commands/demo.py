"""`replay demo`."""

import importlib
from dataclasses import replace

from rich.console import Console

from replay.commands import shared
from replay.commands.shared import Output
from replay.errors import ReplayError
from replay.resources import resource

_STORY = {
    "honest": "An honest turn of a tiny simulated run.",
    "rollout-dropped": "The same turn from a trainer that left one rollout out of the step. Every hash is in order.",
    "round": "A round of the LoRA protocol: its judging, its winner's batch and adapter, and the fold into the head.",
}


def demo(as_json: shared.JsonFlag = False, html: shared.HtmlFlag = None, verbose: shared.VerboseFlag = False) -> None:
    """Audit the embedded run, offline: an honest turn, a tampered one, and a round.

    Example:
        replay demo --html demo.html
    """
    from replay.rendering.progress import TerminalProgress, working

    output = Output(False, html, None, verbose)
    with working("Loading PyTorch, which can take a minute the first time..."):
        importlib.import_module("torch")
        from replay.audit.fixtures import audit_fixture
        from replay.audit.reporting import finished
        from replay.engine.settings import Settings
        from replay.publishers.protocols import read_fixture

    reports = []
    for name, story in _STORY.items():
        if not as_json:
            Console().print(f"\n{story}\n", style="italic")
        with TerminalProgress() as progress:
            report, _ = audit_fixture(resource("fixtures") / name, read_fixture, Settings(), progress)
        reports.append(report)
        if not as_json:
            replace(output, html=None).show(reports[-1])
    if [report.exit_code for report in reports] != [0, 1, 0]:
        found = ", ".join(report.verdict for report in reports)
        raise ReplayError(
            f"the demo's verdicts are {found}, not a pass, a mismatch and a pass; install again, or report it"
        )
    honest, tampered, lora_round = map(finished, reports)
    output.write_page(tampered)
    if as_json:
        turns = [honest.to_dict(), tampered.to_dict()]
        shared.print_json({"schema": "replay-demo-v1", "reports": turns, "rounds": [lora_round.to_dict()]})
