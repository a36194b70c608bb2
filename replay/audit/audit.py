"""One step's audit: the publisher's own checks, then ours on its evidence, as one report."""

from dataclasses import replace
from typing import cast

from replay.audit.options import Options
from replay.audit.outcome.audit import judge_outcome
from replay.audit.step import Outcome, OwnFindings, PublishedStep, Trace
from replay.audit.trace.audit import judge_trace
from replay.errors import ReplayError
from replay.progress import Progress
from replay.report import Report
from replay.trust import accuses, unconfirmed


def _with_sure_findings(step: PublishedStep[Outcome | Trace]) -> tuple[PublishedStep[Outcome | Trace], OwnFindings]:
    """Documents that accuse are judged anew before any weights are fetched.

    The replay then rests on files that have their hashes, or that came the same twice.
    """
    own = step.own_findings()
    if not accuses(own.checks) or step.fetched_again is None:
        return step, own
    try:
        fresh = step.fetched_again()
        return fresh, fresh.own_findings()
    except ReplayError as error:
        return step, replace(own, checks=unconfirmed(own.checks, error))


def audit_step(step: PublishedStep[Outcome | Trace], options: Options, progress: Progress) -> Report:
    """Judge a step to the depth asked for."""
    step, own = _with_sure_findings(step)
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
