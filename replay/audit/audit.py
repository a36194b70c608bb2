"""One step's audit: the publisher's own checks, then ours on its evidence, as one report."""

from dataclasses import replace
from typing import cast

from replay.audit.adaptation import Adaptation
from replay.audit.options import Options
from replay.audit.step import AnyEvidence, Outcome, OwnFindings, PublishedStep, Trace
from replay.errors import ReplayError
from replay.explain.defeat import heeding_checks
from replay.progress import Progress
from replay.report import Report
from replay.trust import accuses, unconfirmed


def _with_sure_findings(step: PublishedStep[AnyEvidence]) -> tuple[PublishedStep[AnyEvidence], OwnFindings]:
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


def audit_step(step: PublishedStep[AnyEvidence], options: Options, progress: Progress) -> Report:
    """Judge a step to the depth asked for."""
    step, own = _with_sure_findings(step)
    # Each judge is imported when it is needed, so that a quick audit starts quickly.
    if isinstance(step.evidence, Trace):
        from replay.audit.trace.audit import judge_trace

        ours = judge_trace(cast(PublishedStep[Trace], step), own, options, progress)
    elif isinstance(step.evidence, Adaptation):
        from replay.audit.adapter.audit import judge_adaptation

        ours = judge_adaptation(cast(PublishedStep[Adaptation], step), own, options, progress)
    else:
        from replay.audit.outcome.audit import judge_outcome

        ours = judge_outcome(cast(PublishedStep[Outcome], step), own, options, progress)
    report = replace(
        ours,
        scope=f"{ours.scope}. {own.scope}" if own.scope else ours.scope,
        summary=(*own.summary, *ours.summary) if own.leads else (*ours.summary, *own.summary),
        not_checked=(*ours.not_checked, *own.not_checked),
        sections={**own.sections, "depth": options.depth, **ours.sections},
    )
    return step.with_source(heeding_checks(report))


def examine_step(step: PublishedStep[AnyEvidence], options: Options) -> Report:
    """What the audit of a published step would cost."""
    from replay.audit.adapter.doctor import examine_adaptation
    from replay.audit.doctor import examine

    if isinstance(step.evidence, Adaptation):
        return examine_adaptation(cast(PublishedStep[Adaptation], step), options)
    return examine(cast(PublishedStep[Outcome], step), options)
