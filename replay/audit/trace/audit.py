"""A traced step's audit, stage by stage. A check's id starts with its stage. torch is imported only for the model."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

from replay.audit.options import Options
from replay.audit.step import OwnFindings, PublishedStep, Trace
from replay.audit.trace import advantages, continuity, gaps, gradient, logprobs, loss, optimizer
from replay.errors import InputError
from replay.findings import Attempt
from replay.progress import Progress
from replay.report import Report
from replay.trust import CannotRunError, Check, resting_on, skipped

if TYPE_CHECKING:
    from replay.audit.trace.replayed import Replayed

T = TypeVar("T")
STAGES = ("advantages", "loss", "gradient", "optimizer", "continuity")
RESTING_ON_RULES = ("advantages", "loss", "gradient")
"""The stages that a trainer's own unknown rules could move."""
RESTING_ON_MODEL = ("loss.logprobs", "loss.old_logprobs", "loss.reference", "gradient.tensors")
NO_SIGNAL = skipped(
    "gradient.signal",
    CannotRunError(
        "every group's rewards are equal, or its rollouts masked, so the gradient is zero whatever the trainer does"
    ),
)
LEFT_FOR_DEEPER = {
    "documents": ("the model's log-probs, the gradient and the optimizer: use --depth weights or --depth full",),
    "weights": ("the model's log-probs and the backward pass: use --depth full",),
    "full": (),
}
JUDGED_IN_PART = {
    "documents": ("loss", "gradient", "optimizer", "continuity"),
    "weights": ("loss", "gradient"),
    "full": (),
}


def stage_of(check: Check) -> str:
    return check.id.partition(".")[0]


def stage_status(checks: Iterable[Check]) -> str:
    """fail, undecided, pass or skipped."""
    checks = list(checks)
    if any(each.status == "fail" for each in checks):
        return "fail"
    if any(each.undecided for each in checks):
        return "undecided"
    return "pass" if any(each.status in ("pass", "warn") for each in checks) else "skipped"


class _TraceAudit:
    def __init__(self, step: PublishedStep[Trace], options: Options, progress: Progress, stack: ExitStack) -> None:
        self._step = step
        self._trace = trace = step.evidence
        self._options = options
        self._progress = progress
        self._stack = stack
        self.bad_input: InputError | None = None
        """The first file or model that could not be read. It stops only the checks that need it."""
        self._replayed = self._attempt(self._replay)
        self.loss = self._attempt(lambda: loss.LossJudge(step, self._replayed))
        self._clip = self._attempt(lambda: gradient.Clip(trace))
        self.comparison = self._attempt(lambda: gradient.Comparison(self._replayed(), self._clip()))
        self._scan = self._attempt(self._scan_update)

    def _attempt(self, get: Callable[[], T]) -> Attempt[T]:
        return Attempt(lambda: self._guarded(get))

    def _guarded(self, get: Callable[[], T]) -> T:
        try:
            return get()
        except InputError as error:
            if type(error) is not InputError:
                raise
            self.bad_input = self.bad_input or error
            raise CannotRunError(str(error)) from None

    def _replay(self) -> "Replayed":
        if self._options.depth != "full":
            raise CannotRunError("the record lacks log-probs that the loss needs; use --depth full")
        self._trace.model()
        from replay.audit.trace.replayed import Replayed

        return Replayed(self._step, self._options, self._progress, self._stack)

    def _scan_update(self) -> optimizer.UpdateScan:
        threads = self._options.settings.cpu_threads
        return optimizer.UpdateScan(self._trace, self._trace.optimizer(), threads, self._progress)

    def checks(self) -> list[Check]:
        trace = self._trace
        depth = self._options.depth
        checks = [advantages.values(trace)]
        if depth == "full":
            checks += self._logprob_checks()
        checks.append(value := loss.value(self.loss))
        checks.append(loss.slopes(self.loss, loss_is_wrong=value.status == "fail"))
        if depth == "full":
            is_other_model = any(each.id == "loss.logprobs" and each.status == "fail" for each in checks)
            checks.append(gradient.tensors(self.comparison, logprobs_are_wrong=is_other_model))
        if not advantages.has_signal(trace):
            checks.append(NO_SIGNAL)
        if depth != "documents":
            checks += [gradient.clip(self._clip), optimizer.weights(self._scan), optimizer.moments(self._scan)]
            checks.append(self._unless_unreadable("continuity.weights", lambda: continuity.weights(trace)))
            checks.append(self._unless_unreadable("continuity.moments", lambda: continuity.moments(trace)))
        return checks

    def _logprob_checks(self) -> list[Check]:
        trace = self._trace
        checks = [self._unless_unreadable("loss.logprobs", lambda: logprobs.policy(self._replayed))]
        if any(each.is_fresh and each.row.old_logp_K is not None for each in trace.rows):
            checks.append(self._unless_unreadable("loss.old_logprobs", lambda: logprobs.old_policy(self._replayed)))
        if trace.kl:
            checks.append(self._unless_unreadable("loss.reference", lambda: logprobs.reference(self._replayed)))
        return checks

    def _unless_unreadable(self, check_id: str, run: Callable[[], Check]) -> Check:
        try:
            return self._guarded(run)
        except CannotRunError as error:
            return skipped(check_id, error)


def judge_trace(step: PublishedStep[Trace], own: OwnFindings, options: Options, progress: Progress) -> Report:
    """Judge each stage from the trainer's own input to it, and name the first that is wrong."""
    with ExitStack() as stack:
        audit = _TraceAudit(step, options, progress, stack)
        checks = [*own.checks, *audit.checks()]
        sections = _figures(audit, options)
    if doubt := step.evidence.model_doubt:
        checks = [resting_on(doubt, [each])[0] if each.id in RESTING_ON_MODEL else each for each in checks]
    by_stage = {stage: [each for each in checks if stage_of(each) == stage] for stage in STAGES}
    if own.assumption:
        by_stage |= {stage: resting_on(own.assumption, by_stage[stage]) for stage in RESTING_ON_RULES}
    statuses = {stage: stage_status(members) for stage, members in by_stage.items()}
    statuses |= {stage: "partial" for stage in JUDGED_IN_PART[options.depth] if statuses[stage] == "pass"}
    first_wrong = next((stage for stage in STAGES if statuses[stage] == "fail"), None)
    # A proven fault is worth more to the user than the error that followed it.
    if audit.bad_input and first_wrong is None:
        raise audit.bad_input
    return Report(
        subject=step.subject,
        scope=_scope(statuses, options.depth),
        checks=tuple(each for members in by_stage.values() for each in members),
        summary=tuple(_summary(statuses, first_wrong, sections)),
        not_checked=(*LEFT_FOR_DEEPER[options.depth], *_taken_on_trust(step.evidence)),
        sections={
            "step": {"number": step.evidence.number, "first_wrong_stage": first_wrong, "stages": statuses},
            **sections,
        },
    )


def _figures(audit: _TraceAudit, options: Options) -> dict[str, Any]:
    judge = audit.loss.or_none()
    objective = float(judge.declared.expected.loss_M.sum()) if judge else math.nan
    replay: dict[str, Any] = {"objective_loss": gaps.finite_or_none(objective)}
    comparison = audit.comparison.or_none() if options.depth == "full" else None
    if comparison is None:
        return {"replay": replay, "gradient": None}
    from replay.engine.machine import describe

    replay["preclip_gradient_norm"] = comparison.ours.step.preclip_norm
    return {"replay": replay, "gradient": comparison.section(), "environment": describe(options.settings)}


def _scope(statuses: dict[str, str], depth: str) -> str:
    judged = [stage for stage, status in statuses.items() if status in ("pass", "partial", "fail")]
    scope = f"{', '.join(judged)}, each from the trainer's own input to it" if judged else "no stage could be judged"
    return scope if depth == "full" else f"{scope}; the model was not run"


def _summary(statuses: dict[str, str], first_wrong: str | None, sections: dict[str, Any]) -> list[str]:
    lines = []
    if first_wrong:
        lines.append(f"The first wrong stage is {first_wrong}.")
    elif undecided := [stage for stage, status in statuses.items() if status == "undecided"]:
        lines.append(f"No stage is proven wrong, but these could not be cleared: {', '.join(undecided)}.")
    figures = sections["gradient"]
    if figures and figures["gap"] is not None and statuses["gradient"] == "pass":
        noise = "" if figures["noise"] is None else f", and our own two precisions lie {figures['noise']:.2%} apart"
        lines.append(f"The gradient lies {figures['gap']:.2%} from ours{noise}.")
    return lines


def _taken_on_trust(trace: Trace) -> list[str]:
    if any(not each.is_fresh and each.row.old_logp_K is not None for each in trace.rows):
        return ["the old log-probs of rollouts that an earlier step sampled: audit that step too"]
    return []
