"""An outcome's audit, depth by depth. torch is imported only once there is a model to run."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from replay.audit.disk import disk_needed, require_disk
from replay.audit.inputs import StepCheckpoints, file_hashes
from replay.audit.options import Options
from replay.audit.outcome import agreement, attribution, figures
from replay.audit.outcome.sampling import BatchSampling
from replay.audit.outcome.weights import PublishedWeights
from replay.audit.step import Outcome, OwnFindings, PublishedStep, Role
from replay.audit.subsets import SEED_BITS
from replay.errors import InputError
from replay.findings import Attempt
from replay.progress import Progress
from replay.report import Report
from replay.store.files import write_bytes
from replay.trust import Check, accuses, resting_on, skipped
from replay.wording import count, join_truncated

if TYPE_CHECKING:
    from replay.audit.outcome.replayed import Replayed

_UNSAMPLED = "whether the head sampled these rollouts: use `verify sampling`, or --depth full"
LEFT_FOR_DEEPER = {
    "documents": ("the weights and the model's log-probs: use --depth weights or --depth full", _UNSAMPLED),
    "weights": ("whether the step follows from the batch: use --depth full", _UNSAMPLED),
    "full": (),
}
APART_FROM_OBJECTIVE = ("replay.logprobs", "replay.k3", "replay.support")
"""The checks of a replay that no reward, advantage or coefficient can move."""


@dataclass
class _Draft:
    """The report so far."""

    checks: list[Check] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    sections: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(("replay", "weights", "suspects")))
    reproduced: bool = False
    coverage: str = ""
    """How many rollouts attribution could test."""


def judge_outcome(step: PublishedStep[Outcome], own: OwnFindings, options: Options, progress: Progress) -> Report:
    """Bound the new weights, then replay the plan and compare."""
    draft = _Draft()
    if options.depth != "documents":
        try:
            _judge_checkpoints(step, own, options, progress, draft)
        except InputError as error:
            # A proven fault is worth more to the user than the error that followed it.
            if not accuses((*own.checks, *draft.checks)):
                raise
            draft.checks.append(skipped("replay.inputs", error))
    checks = [_settled_by_id(each) for each in draft.checks] if draft.reproduced else draft.checks
    return Report(
        subject=step.subject,
        scope=step.evidence.withheld_scope or _scope(own, checks, options, draft.coverage),
        checks=(*own.checks, *checks),
        summary=tuple(draft.summary),
        not_checked=(*draft.not_checked, *LEFT_FOR_DEEPER[options.depth]),
        sections=draft.sections,
        reproduced=draft.reproduced,
    )


def _settled_by_id(check: Check) -> Check:
    """A replay that has the published id says all that a comparison with the published files could."""
    if check.status == "skipped" and check.id.startswith(("weights.", "master.output")):
        return replace(check, undecided=False)
    return check


def _scope(own: OwnFindings, checks: list[Check], options: Options, coverage: str) -> str:
    ran = {each.id for each in checks if each.status != "skipped"}
    were_compared = bool(ran & {"weights.bounds", "weights.agreement"})
    were_opened = bool(ran & {"weights.files", "weights.tensors", "weights.frozen"})
    parts = {
        "documents" if own.is_complete else "part of the documents": True,
        "the candidate's files": were_opened and not were_compared,
        "weight bounds": "weights.bounds" in ran,
        "sampled log-probs": "replay.logprobs" in ran and not options.replays,
        "replayed loss and gradient": "replay.gradient_norm" in ran,
        "replayed weights": "weights.agreement" in ran,
    }
    scope = ", ".join(part for part, was_checked in parts.items() if was_checked)
    if were_compared:
        return f"{scope}; {coverage}" if coverage else scope
    return f"{scope}; {'the step' if were_opened else 'weights'} not compared"


def _judge_checkpoints(
    step: PublishedStep[Outcome], own: OwnFindings, options: Options, progress: Progress, draft: _Draft
) -> None:
    if options.depth == "full" and options.settings.on_gpu:
        from replay.engine.machine import prototype

        prototype(options.settings)  # Refuses a missing GPU before anything is downloaded.
    with _auditor_seed(step, options) as seed, ExitStack() as stack:
        checkpoints = StepCheckpoints(step, options, progress, stack)
        roles = checkpoints.wanted()
        require_disk(disk_needed(step.evidence, checkpoints, roles, options), step.store, options.out)
        weights = PublishedWeights(step.evidence, checkpoints, options, progress, seed)
        draft.checks += [file_hashes(checkpoints, roles), *weights.checks()]
        draft.sections["inputs"] = {role.value: checkpoint.id for role, checkpoint in checkpoints.opened.items()}
        if options.depth == "full":
            batch = BatchSampling(step)
            replayed = Attempt(lambda: _replay(step, weights, stack, batch))
            checks = _judge_replay(replayed, weights, draft)
            for each in checks:
                of_objective = None if each.id in APART_FROM_OBJECTIVE else own.objective_assumption
                draft.checks += resting_on(own.assumption or of_objective, [each])
            described = batch.describe(replayed, seed)
            draft.checks += described.checks
            draft.summary += described.summary
            draft.not_checked += described.not_checked
            draft.sections |= described.sections
    checkpoints.compact_candidate()


@contextmanager
def _auditor_seed(step: PublishedStep[Outcome], options: Options) -> Iterator[int]:
    """Drawn after the step was published. It is kept until the audit ends, so that a resumed one uses it too."""
    if options.seed is not None or options.depth != "full":
        yield options.seed or 0
        return
    path = step.store.folder("seeds") / step.key
    seed = secrets.randbits(SEED_BITS)
    with suppress(OSError, ValueError):
        seed = abs(int(path.read_text()))
    write_bytes(path, str(seed).encode())
    yield seed
    path.unlink(missing_ok=True)


def _replay(
    step: PublishedStep[Outcome], weights: PublishedWeights, stack: ExitStack, batch: BatchSampling
) -> "Replayed":
    step.plan()
    weights.checkpoints.sources[Role.HEAD]()
    if weights.outcome.rules().loss.kl:
        weights.checkpoints.sources[Role.REFERENCE]()
    from replay.audit.outcome.replayed import Replayed

    return Replayed(step, weights, stack, batch.sampler)


def _replay_checks(
    replayed: "Attempt[Replayed]", weights: PublishedWeights, units: Attempt[list[attribution.Attributed]]
) -> list[Check]:
    """The checks that run the model. The weights go first: if they need a second precision, the figures share it."""
    of_weights = []
    if weights.options.replays:
        of_weights = [agreement.weights(replayed), attribution.rollout_weights(units)]
        if not replayed.error and not weights.masters.before.error and weights.masters.after():
            of_weights.append(agreement.master(replayed))
    gradient_norm = figures.gradient_norm(replayed)
    step_size = figures.step_size(replayed)
    loss = figures.loss(replayed)
    of_rows = [figures.logprobs(replayed)]
    rules = weights.outcome.rules.or_none()
    if rules and rules.loss.kl:
        of_rows.append(figures.k3_means(replayed))
    if rules and rules.loss.support:
        of_rows.append(figures.support(replayed))
    if rules and rules.loss.derail:
        of_rows.append(figures.derail(replayed))
    return [*of_rows, loss, step_size, gradient_norm, *of_weights]


def _judge_replay(replayed: "Attempt[Replayed]", weights: PublishedWeights, draft: _Draft) -> list[Check]:
    is_whole = weights.options.replays
    units = Attempt(lambda: attribution.attribute(replayed()))
    checks = _replay_checks(replayed, weights, units)
    if not replayed.error and replayed().sampled_rows and replayed().replays.has_second_scores:
        # Whatever has been measured since takes the estimate's place, in the checks that it had cleared too.
        units = Attempt(lambda: attribution.attribute(replayed()))
        checks = _replay_checks(replayed, weights, units)

    if replayed.error:
        return checks
    if is_whole:
        _describe_replay(replayed(), next(each for each in checks if each.id == "weights.agreement"), draft)
        _describe_attribution(units.or_none(), replayed(), draft)
        return checks
    _describe_sample(replayed(), draft)
    if weights.outcome.rows.error:
        # With no figures to hold a sample against, it has checked nothing.
        return [replace(each, undecided=each.undecided or each.status == "skipped") for each in checks]
    return checks


def _describe_sample(replayed: "Replayed", draft: _Draft) -> None:
    taken = len(replayed.rows)
    total = len(replayed.stage.rows)
    lies = max(1, round(total / 10))
    misses_all = 1.0
    for lie in range(lies):
        misses_all *= max(0, total - taken - lie) / (total - lie)
    misses_one = 1 - taken / total
    draft.sections["sample"] = {
        "rows": list(replayed.rows),
        "seed": replayed.weights.seed,
        "chance_of_missing": {"one_row": misses_one, "a_tenth_of_rows": misses_all},
    }
    draft.summary.append(
        f"{taken:,} of {count(total, 'rollout')} were scored. A false log-prob in one row is missed "
        f"{misses_one:.0%} of the time, and in {count(lies, 'row')} {misses_all:.1%} of the time."
    )
    draft.not_checked.append("the gradient, and so whether the step follows from the batch: leave out --sample")


def _describe_replay(replayed: "Replayed", agreed: Check, draft: _Draft) -> None:
    from replay.engine.machine import describe

    weights = replayed.weights
    replayed_id = None if weights.masters.before.error else replayed.against_published().checkpoint_id
    draft.reproduced = replayed_id is not None and replayed_id == replayed.outcome.candidate_id.value
    update = replayed.replays.first()
    scored = update.scored
    draft.sections["environment"] = describe(weights.options.settings)
    draft.sections["replay"] = {
        "checkpoint": replayed_id,
        "objective_loss": scored.objective_loss,
        "preclip_gradient_norm": update.step.preclip_norm,
        "tensor_gradient_norms": update.step.gradient_norms,
        "rows": [
            {
                "advantage": row.advantage,
                "loss": loss.loss,
                "logprob_mean": float(scores.logp_K.mean(dtype="float64")),
                "k3_mean": loss.k3_mean,
            }
            for row, scores, loss in zip(replayed.stage.rows, scored.scores, scored.losses, strict=True)
        ],
    }
    if replayed.sampled_rows and not replayed.replays.noise_was_measured:
        draft.sections["replay"]["noise_sample"] = {"rows": list(replayed.sampled_rows), "seed": weights.seed}
        draft.not_checked.append(f"the noise in a whole second replay: it was {agreement.estimated_from(replayed)}")
    if replayed_id is None or Attempt(weights.comparable).error:
        return
    draft.sections["weights"] = section = agreement.section(replayed)
    line = f"{section['agreement']:.2%} of the {section['moved']:,} weights that moved agree with our replay"
    if noise := section["noise"]:
        basis = f", {agreement.estimated_from(replayed)}" if noise["estimated_from"] else ", measured in full"
        line += f" (our two precisions: {noise['agreement']:.2%}{basis}); "
        line += f"{section['unexplained']:.0%} of the update is "
        line += f"unexplained, against {noise['unexplained']:.0%} for noise"
        if agreed.status == "pass":
            line += ", which is within what noise allows"
    draft.summary.append(f"{line}.")


def _describe_attribution(units: list[attribution.Attributed] | None, replayed: "Replayed", draft: _Draft) -> None:
    if units is None:
        draft.coverage = f"0 of {count(len(replayed.stage.rows), 'rollout')} testable"
        if draft.reproduced or draft.sections["weights"]:
            draft.sections["suspects"] = []
        return
    draft.coverage = attribution.coverage(units)
    draft.sections["suspects"] = [unit.to_dict() for unit in attribution.suspects(units)]
    faint = [row for unit in units if not unit.is_testable for row in unit.rows]
    draft.sections["attribution"] = {
        "seed": replayed.weights.seed,
        "rows": [unit.to_dict() for unit in units],
        "untestable": faint,
        "doubted": [row for unit in units if unit.is_doubted for row in unit.rows],
    }
    if faint:
        draft.not_checked.append(f"the weight in the step of rows {join_truncated(faint, 12)}: too faint to test")
    if any(len(unit.rows) > 1 for unit in units):
        draft.not_checked.append("single rollouts' weights: a batch this large is fitted by groups")
