"""One step's audit: the publisher's own checks, then ours on its evidence, as one report."""

from dataclasses import replace

from replay.audit.options import Options
from replay.audit.outcome.audit import judge_outcome
from replay.audit.step import Outcome, PublishedStep
from replay.progress import Progress
from replay.report import Report


def audit_step(step: PublishedStep[Outcome], options: Options, progress: Progress) -> Report:
    """Judge a step to the depth asked for."""
    own = step.own_findings()
    ours = judge_outcome(step, own, options, progress)
    report = replace(
        ours,
        scope=f"{ours.scope}. {own.scope}" if own.scope else ours.scope,
        checks=(*own.checks, *ours.checks),
        summary=(*ours.summary, *own.summary),
        not_checked=(*ours.not_checked, *own.not_checked),
        sections={**own.sections, "depth": options.depth, **ours.sections},
    )
    return step.with_source(report)
