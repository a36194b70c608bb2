"""One visit in the terminal: the findings that count, then what is new, then what is covered."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from replay.rendering.columns import show_hanging, show_paragraph
from replay.rendering.outside_text import plain
from replay.rendering.terminal import show_bullets, show_unchecked
from replay.trust import EXIT_NO_REPORT, Verdict
from replay.watch.log import BLINDING
from replay.watch.summary import Summary
from replay.wording import join_truncated, sentence

FINDINGS_SHOWN = 8
DETAILS_SHOWN = 2
_BADGES = {
    Verdict.MISMATCH.exit_code: ("mismatch", "red"),
    EXIT_NO_REPORT: ("incomplete", "yellow"),
    Verdict.INCONCLUSIVE.exit_code: ("attention", "yellow"),
}


def _finding(finding: dict[str, Any], *, verbose: bool) -> tuple[Text, Text]:
    style = "bold red" if finding["kind"] == "mismatch" else "yellow"
    details = finding["details"]
    text = join_truncated(details, len(details) if verbose else DETAILS_SHOWN, "; ")
    mark = Text(f"{'new' if finding['is_new'] else 'open'} {finding['number']}", style)
    return mark, Text.assemble(plain(f"{finding['title']}: ", "bold"), plain(text))


def show_visit(console: Console, summary: Summary, folder: Path, *, verbose: bool = False) -> None:
    report = summary.report
    visit = report.sections["watch"]
    word, colour = _BADGES.get(summary.exit_code, ("done" if summary.has_news else "up to date", "green"))
    if summary.exit_code == EXIT_NO_REPORT and any(each["kind"] == "outage" for each in visit["findings"]):
        word = "unreachable"
    mark = Text(f" {word.upper()} ", f"bold reverse {colour}")
    show_paragraph(
        console, Text.assemble(mark, " ", plain(report.subject, "bold"), plain(f", {visit['visited_at']}", "dim"))
    )
    findings = visit["findings"] if verbose else visit["findings"][:FINDINGS_SHOWN]
    if findings:
        console.print()
        show_hanging(console, [_finding(each, verbose=verbose) for each in findings])
        if rest := len(visit["findings"]) - len(findings):
            console.print(Text(f"and {rest:,} more (--verbose)", "dim"))
        console.print()
    lines = [*report.summary, sentence(report.scope)]
    if not summary.has_news and not summary.exit_code:
        lines.insert(0, "Nothing is new.")
    show_bullets(console, lines)
    show_unchecked(console, report.not_checked)
    console.print(plain(f"Written to {folder / 'index.html'}", "dim"), soft_wrap=True)
    if any(each["is_open"] and each["kind"] not in BLINDING for each in findings):
        command = shlex.join(["replay", "watch", "--out", str(folder), "--acknowledge", "NUMBER"])
        console.print(plain(f"To close a finding: {command}", "dim"), soft_wrap=True)
