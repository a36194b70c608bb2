"""Joins recorded steps to the audit, for `replay step` and `replay.audit_step` alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from replay.audit.audit import audit_step
from replay.audit.options import Options
from replay.audit.reporting import finished
from replay.audit.step import PublishedStep, Trace
from replay.audit.trace.against import compare_steps, require_tolerance
from replay.audit.trace.folder import combined
from replay.errors import InputError
from replay.progress import Progress
from replay.publishers.trl.record import Record, find_steps
from replay.publishers.trl.step import describe_step
from replay.publishers.trl.weights import BaseModels
from replay.report import Report
from replay.store.store import Store
from replay.trust import Basis, Finding, accuses, conclude, nothing_to_check, skipped
from replay.wording import count


def judge_records(
    path: Path,
    against: Path | None,
    options: Options,
    progress: Progress,
    *,
    tolerance: float,
    strict: bool,
    offline: bool,
    require: Sequence[str],
) -> Report:
    """Audit one step or a folder of them or, with `against`, compare them with another run's."""
    require_tolerance(tolerance)
    if tolerance and against is None:
        raise InputError("--tolerance: it is for a comparison, and an audit measures its own; add --against OLD")
    bases = BaseModels(options.given.get("base"), progress, offline=offline)

    def describe(folder: Path) -> PublishedStep[Trace]:
        return describe_step(folder, bases, Store(), strict=strict)

    def audit(folder: Path) -> Report:
        return finished(_unless_incomplete(audit_step(describe(folder), options, progress), folder), require)

    def compare(new: Path, old: Path) -> Report:
        report = compare_steps(describe(new), describe(old), tolerance)
        return finished(_unless_incomplete(report, new, old), require)

    path = path.expanduser()
    steps = find_steps(path)
    is_one_step = steps[0] in (path, path.parent)
    if against is None:
        if is_one_step:
            return audit(steps[0])
        report = combined(f"steps in {path}", {each.name: partial(audit, each) for each in steps})
        return finished(_with_hint(report, path))

    against = against.expanduser()
    old_steps = find_steps(against)
    is_one_old_step = old_steps[0] in (against, against.parent)
    if is_one_step and is_one_old_step:
        return compare(steps[0], old_steps[0])
    new = _numbered(steps, is_one_step)
    old = _numbered(old_steps, is_one_old_step)
    shared = sorted(new.keys() & old.keys())
    if not shared:
        raise InputError(f"{against}: has none of the steps in {path}; record the same steps in both runs")
    if is_one_step or is_one_old_step:
        return compare(new[shared[0]], old[shared[0]])
    comparisons = {str(number): partial(compare, new[number], old[number]) for number in shared}
    report = combined(
        f"steps in {path} against {against}", comparisons, {"consistent": "the same", "mismatch": "different"}
    )
    return finished(_with_unmatched(report, new, old))


def _unless_incomplete(report: Report, *folders: Path) -> Report:
    """A file that is missing or cut short is an error even if no check read it, but it erases no proven fault."""
    if not accuses(report.checks):
        for folder in folders:
            Record(folder).require_whole()
    return report


def _with_hint(report: Report, path: Path) -> Report:
    troubled = [each.id.removeprefix("step.") for each in report.checks if each.status == "fail" or each.undecided]
    if not troubled:
        return report
    return replace(
        report, summary=(*report.summary, f"For each check of a step: replay step {path / troubled[0]} --verbose")
    )


def _numbered(steps: list[Path], is_one_step: bool) -> dict[int, Path]:
    """A step that stands alone may have been renamed."""
    return {Record(each).step if is_one_step else int(each.name): each for each in steps}


def _with_unmatched(report: Report, new: dict[int, Path], old: dict[int, Path]) -> Report:
    """A step that has gone is a difference. One that the old run never had is only not compared."""
    is_gone = [Finding(Basis.RECORD, "the new run has no such step")]
    is_added = nothing_to_check("the old run has no such step")
    gone = [conclude(f"step.{number}", is_gone, proved="") for number in old if number not in new]
    added = [skipped(f"step.{number}", is_added) for number in new if number not in old]
    compared = [each["against"] for each in report.sections["steps"]]
    leading = next((each for each in compared if each["first_differing_stage"]), compared[0])
    summary = (*report.summary, f"The new run lacks {count(len(gone), 'step')} of the old.") if gone else report.summary
    return replace(
        report, checks=(*report.checks, *gone, *added), summary=summary, sections=report.sections | {"against": leading}
    )
