"""One step's audit: the publisher's own checks, then ours on its evidence, as one report."""

from dataclasses import replace
from typing import cast

from replay.audit.options import Options
from replay.audit.outcome.audit import judge_outcome
from replay.audit.step import Outcome, PublishedStep, Trace
from replay.audit.trace.audit import judge_trace
from replay.progress import Progress
from replay.report import Report


def audit_step(step: PublishedStep[Outcome | Trace], options: Options, progress: Progress) -> Report:
    """Judge a step to the depth asked for."""
    own = step.own_findings()
    if isinstance(step.evidence, Trace):
        ours = judge_trace(cast(PublishedStep[Trace], step), own, options, progress)
    else:
        ours = judge_outcome(cast(PublishedStep[Outcome], step), own, options, progress)
    report = replace(
        ours,
        scope=f"{ours.scope}. {own.scope}" if own.scope else ours.scope,
        summary=(*ours.summary, *own.summary),
        not_checked=(*ours.not_checked, *own.not_checked),
        sections={**own.sections, "depth": options.depth, **ours.sections},
    )
    return step.with_source(report)
